"""Local intrinsic dimensionality (Ma et al., ICLR 2018)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import layer_rows
from guard.parts.heads import Head, Regression
from guard.parts.neighbours import nearest_distances
from guard.run import Run
from guard.specs import require_range

_WIDEST = 8192


@register
@dataclass(frozen=True)
class IntrinsicDimension(Detector):
    """Logistic regression on each layer's log LID, where LID = -k / sum_i ln(r_i / r_k) and r_1..r_k are the
    distances to the k nearest of a fixed bank of clean activations.

    The bank holds no input that is ever scored, so no neighbour is dropped.

    Options:
        k, bank: The paper takes 20 or 30 of 100.
        every_layer: Read all layers, as the paper does, not only the chosen ones.
    """

    k: int = 20
    bank: int = 100
    every_layer: bool = False
    name = "lid"
    head: ClassVar[Head] = Regression()
    needs_layers = True
    needs = "clean data, attacks"
    cost = "100 distances for each layer"

    def __post_init__(self) -> None:
        require_range(f"{self.name}:bank", self.bank, 3, 2000)
        require_range(f"{self.name}:k", self.k, 2, self.bank)

    @property
    def most_rows(self) -> int:
        return self.bank

    def prepare(self, reference: Reference) -> State:
        return {"layers": reference.subject.anatomy.layers(every=self.every_layer)}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {name: layer_rows(run, name, _WIDEST) for name in state["layers"]}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        centres = {name: bank.mean(axis=0) for name, bank in rows.items()}
        return {**state, "centres": centres, "banks": {name: rows[name] - centres[name] for name in rows}}

    def distances(self, state: State, run: Run, *, rising: bool = True) -> list[Tensor]:
        return [
            nearest_distances(rows - state["centres"][name], state["banks"][name], self.k, rising=rising)
            for name, rows in self.collect(state, run).items()
        ]

    def evidence(self, state: State, run: Run) -> Tensor:
        layers = self.distances(state, run, rising=False)
        return ops.log(ops.stack([intrinsic_dimension(each) for each in layers], axis=1))


def intrinsic_dimension(distances: Tensor) -> Tensor:
    ratios = distances / ops.max(distances, axis=1, keepdims=True)
    # The floor keeps the estimate finite where all distances are equal.
    return 1 / ops.maximum(-ops.mean(ops.log(ratios), axis=1), 1e-3)
