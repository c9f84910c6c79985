"""Deep neural rejection (Sotgiu et al., EURASIP Journal on Information Security, 2020)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import layer_rows
from guard.parts.kernels import MOST_ROWS, decisions, fit_one_versus_rest
from guard.run import Run
from guard.specs import require_range

_WIDEST = 4096


@register
@dataclass(frozen=True)
class DeepNeuralRejection(Detector):
    """An RBF machine on each of the last three chosen layers learns the classes, and a fourth learns them from
    those three's decisions. The score is minus the fourth's top decision, which falls away from the clean data.

    The machines are one-versus-rest, as in the original paper; the review adds Platt probabilities. The fourth
    learns from cross-validated decisions.

    Options:
        c: The penalty of the layers' machines. The review takes 1, and 100 on MNIST.
    """

    c: float = 1.0
    name = "dnr"
    needs_layers = True
    most_rows = MOST_ROWS
    needs = "clean data, several of each class; labels help"
    cost = "kernels against up to 3,000 vectors in each of three layers"

    def __post_init__(self) -> None:
        require_range("dnr:c", self.c, 1e-6, 1e6)

    def prepare(self, reference: Reference) -> State:
        reference.learnable(self.name, MOST_ROWS)
        return {"layers": reference.subject.anatomy.chosen[-3:]}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {name: layer_rows(run, name, _WIDEST) for name in state["layers"]}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        usable = reference.learnable(self.name, MOST_ROWS)
        labels = reference.labels[usable]
        fits = [fit_one_versus_rest(rows[name][usable], labels, self.c) for name in state["layers"]]
        combiner, _ = fit_one_versus_rest(np.hstack([unseen for _, unseen in fits]), labels, 1.0)
        return {**state, "machines": [svm for svm, _ in fits], "combiner": combiner}

    def evidence(self, state: State, run: Run) -> Tensor:
        layers = zip(state["machines"], self.collect(state, run).values(), strict=True)
        combined = decisions(state["combiner"], ops.concatenate([decisions(svm, rows) for svm, rows in layers], axis=1))
        return -ops.max(combined, axis=1, keepdims=True)
