"""Disagreement with a second model (Monteiro, Albuquerque, Akhtar and Falk, IJCNN 2019)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register, variant
from guard.errors import ModelError
from guard.parts.doubt import log_odds
from guard.parts.kernels import SupportVectors
from guard.parts.looks import fall
from guard.parts.retraining import BATCH, run_copy, tuned_copy, why_not_tunable
from guard.run import Run, Subject
from guard.specs import require_range


@register
@dataclass(frozen=True)
class SecondModel(Detector):
    """A support vector machine on how two models' logits differ.

    The second model is a copy of the first, tuned on noisy inputs. `SecondModel.using` takes one of your own.

    Options:
        steps, noise: The copy's training batches, and the noise in them as a share of the input's range.
    """

    steps: int = 150
    noise: float = 0.05
    name = "second_model"
    head = SupportVectors()
    needs_numbers = True
    needs = "clean data, attacks; labels help"
    cost = "one more pass"
    predict: ClassVar[Callable[[np.ndarray], np.ndarray] | None] = None

    def __post_init__(self) -> None:
        require_range("second_model:steps", self.steps, 1, 1_000_000)
        require_range("second_model:noise", self.noise, 0, 1)

    @classmethod
    def using(cls, predict: Callable[[np.ndarray], np.ndarray], name: str = "own_second_model") -> Detector:
        """`predict` takes a batch in unit space, and returns a probability for each class."""
        return variant(cls, name, predict=staticmethod(predict))

    def refusal(self, subject: Subject) -> str | None:
        return super().refusal(subject) or (None if self.precomputes({}) else why_not_tunable(subject))

    def prepare(self, reference: Reference) -> State:
        subject, inputs = reference.subject, reference.subject.inputs
        if self.precomputes({}):
            state = {"classes": subject.anatomy.classes}
            self.precompute(state, reference.unit[:2])
            return state

        def draw() -> list[np.ndarray]:
            *batch, labels = reference.batch(BATCH)
            unit = inputs.field.to_unit(batch[inputs.primary])
            noisy = inputs.field.as_delivered(unit + self.noise * reference.rng.standard_normal(unit.shape), unit)
            return [*inputs.with_primary(batch, noisy), labels]

        def loss(run: Run, extra: State, targets: list[Tensor]) -> Tensor:
            return ops.mean(ops.sparse_categorical_crossentropy(targets[0], run.logits, from_logits=True))

        return {"copy": tuned_copy(subject, loss, draw, self.steps)}

    def precomputes(self, state: State) -> bool:
        return type(self).predict is not None

    def precompute(self, state: State, unit: np.ndarray) -> np.ndarray:
        predict, wanted = type(self).predict, (len(unit), state["classes"])
        found = np.asarray(predict(unit), np.float32) if predict and len(unit) else np.zeros(wanted, np.float32)
        if found.shape != wanted or (found < 0).any():
            raise ModelError(f"The second model must return probabilities of shape {wanted}. Received: {found.shape}.")
        return np.log(found + 1e-20)

    def evidence(self, state: State, run: Run) -> Tensor:
        other = run_copy(state["copy"], run).logits if "copy" in state else run.precomputed[self.name]
        own, other = ops.log_softmax(run.logits), ops.log_softmax(other)
        return ops.concatenate([log_odds(own, run.predicted)[:, None], fall(own, other, run.predicted)], axis=1)
