"""Nearest-neighbour influence functions (Cohen, Sapiro and Giryes, CVPR 2020)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor, to_numpy, to_tensors
from guard.detectors.base import Reference, State
from guard.detectors.registry import register
from guard.parts.banked import Banked
from guard.parts.gaussians import projected, whitener
from guard.parts.heads import Regression
from guard.parts.neighbours import top_shares
from guard.run import Run
from guard.specs import require_range

_LOGITS = "/logits"


@register
@dataclass(frozen=True)
class Influence(Banked):
    """Logistic regression on how near, and how high in rank, the most helpful and most harmful clean inputs lie.

    Influence is that on the last layer alone: the product of two inputs' features under the inverse covariance,
    times the product of their loss gradients in the logits.

    Options:
        k: How many of each kind count.
    """

    k: int = 50
    name = "influence"
    head = Regression()
    needs = "clean data, attacks; labels help"

    def __post_init__(self) -> None:
        require_range("influence:k", self.k, 1, 1000)

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {**super().collect(state, run), _LOGITS: run.logits}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        state = super().fit(state, rows, reference)
        features, logits = state["banks"][-1]["rows"], rows[_LOGITS]
        axes, marked = whitener(features), np.eye(logits.shape[1], dtype=np.float32)[state["labels"]]
        return {
            **state,
            "solved": axes @ (features @ axes).T,
            "pulls": to_numpy(_pull(*to_tensors([logits, marked]))).T,
        }

    def evidence(self, state: State, run: Run) -> Tensor:
        features = projected(state["banks"][-1], self.collect(state, run)[state["layers"][-1]])
        pulls = ops.matmul(_pull(run.logits, run.predicted), state["pulls"])
        influence, columns = ops.matmul(features, state["solved"]) * pulls, []
        for weights in (top_shares(influence, self.k), top_shares(-influence, self.k)):
            for distances in self.distances(state, run):
                typical = ops.sum(weights * distances, axis=1, keepdims=True)
                columns += [ops.log(typical), ops.mean(ops.sigmoid(20 * (typical - distances)), axis=1, keepdims=True)]
        return ops.concatenate(columns, axis=1)


def _pull(logits: Tensor, marked: Tensor) -> Tensor:
    """The direction of cross-entropy's gradient. Its length vanishes for a confident answer."""
    return marked - ops.softmax(logits - 1e9 * marked)
