"""How features evolve across layers (Carrara et al., ECCV workshops 2018; Wójcik et al., 2020)."""

from dataclasses import dataclass

import numpy as np

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.agreement import agreement, fit_agreement
from guard.parts.features import layer_rows
from guard.parts.perceptron import Network
from guard.run import Run

_WIDEST, _LOGITS = 1024, "/logits"


@register
@dataclass(frozen=True)
class Evolution(Detector):
    """A linear autoencoder encodes each layer. A small network reads, layer after layer, its reconstruction error
    and where the code lies among the classes (`parts.agreement`).
    """

    name = "evolution"
    head = Network()
    needs_layers = True
    needs = "clean data, attacks"
    cost = "one projection for each layer"

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {**{name: layer_rows(run, name, _WIDEST) for name in state["layers"]}, _LOGITS: run.logits}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        return {**state, "fit": fit_agreement([rows[name] for name in state["layers"]], rows[_LOGITS], reference.rng)}

    def evidence(self, state: State, run: Run) -> Tensor:
        *layers, logits = self.collect(state, run).values()
        return agreement(state["fit"], layers, logits, run.predicted)
