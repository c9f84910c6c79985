"""Reverse cross-entropy (Pang, Du, Dong and Zhu, NeurIPS 2018)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.density import fit_density, log_density
from guard.parts.features import layer_rows
from guard.parts.retraining import BATCH, run_copy, tuned_copy, why_not_tunable
from guard.run import Run, Subject
from guard.specs import require_range

_WIDEST = 2048


@register
@dataclass(frozen=True)
class ReverseCrossEntropy(Detector):
    """A copy of the model is tuned to spread softmax(-logits) evenly over the wrong classes, which gathers each
    class's features. The score is minus the kernel density of the copy's last layer in the model's predicted class.

    Options:
        steps: Training batches.
    """

    steps: int = 150
    name = "rce"
    most_rows = 2000
    needs = "clean data; labels help"
    cost = "one more pass"

    def __post_init__(self) -> None:
        require_range("rce:steps", self.steps, 1, 1_000_000)

    def refusal(self, subject: Subject) -> str | None:
        return why_not_tunable(subject)

    def prepare(self, reference: Reference) -> State:
        classes = reference.subject.anatomy.classes

        def loss(run: Run, extra: State, targets: list[Tensor]) -> Tensor:
            wrong = (1 - ops.one_hot(targets[0], classes, dtype="float32")) / (classes - 1)
            return -ops.mean(ops.sum(wrong * ops.log_softmax(-run.logits), axis=1))

        copy = tuned_copy(reference.subject, loss, lambda: reference.batch(BATCH), self.steps)
        return {"copy": copy, "last": reference.subject.anatomy.chosen[-1]}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {"features": layer_rows(run_copy(state["copy"], run, [state["last"]]), state["last"], _WIDEST)}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        return {**state, **fit_density(rows["features"], reference.labels, reference.subject.anatomy.classes)}

    def evidence(self, state: State, run: Run) -> Tensor:
        return -log_density(state, self.collect(state, run)["features"], run.predicted)[:, None]
