"""The model as an attacker sees it: compiled logits and gradients, in unit space."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from guard import backend
from guard.backend import Tensor
from guard.parts.features import picked
from guard.run import Subject


@dataclass(frozen=True)
class Origins:
    """Clean inputs to attack, which the model gets right."""

    batch: list[np.ndarray]
    unit: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> "Origins":
        return Origins([part[rows] for part in self.batch], self.unit[rows], self.labels[rows])

    def per_row(self, values: Any) -> np.ndarray:
        """One value for each row, shaped to broadcast against `unit`."""
        values = np.broadcast_to(values, len(self))
        return values.astype(bool if values.dtype == bool else np.float32).reshape(-1, *[1] * (self.unit.ndim - 1))


class Target:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.field, self.classes = subject, subject.inputs.field, subject.anatomy.classes
        self._logits = subject.compile(self._logits_at)
        self._slope = subject.compile(self._slope_at)

    def origins(self, batch: list[np.ndarray], labels: np.ndarray) -> Origins:
        return Origins(batch, self.field.to_unit(batch[self.subject.inputs.primary]), labels)

    def delivered(self, origins: Origins, unit: np.ndarray, *, rounded: bool = True) -> list[np.ndarray]:
        """Changed inputs as they would arrive. Images are 8-bit, unless not `rounded` and the model takes floats."""
        if not rounded and self.field.kind == "image" and self.field.dtype.startswith("float"):
            primary = self.field.from_unit(np.clip(unit, 0, 1)).astype(self.field.dtype)
        else:
            primary = self.field.as_delivered(unit, origins.unit)
        return self.subject.inputs.with_primary(origins.batch, primary)

    def rounded(self, origins: Origins, unit: np.ndarray) -> np.ndarray:
        return self.field.to_unit(self.field.as_delivered(unit, origins.unit))

    def fooled(self, origins: Origins, delivered: list[np.ndarray]) -> np.ndarray:
        return self.subject.logits(delivered).argmax(axis=1) != origins.labels

    def logits(self, origins: Origins, unit: np.ndarray) -> np.ndarray:
        return self._logits(self.subject.inputs.with_primary(origins.batch, unit.astype(np.float32)))

    def slope(
        self, origins: Origins, unit: np.ndarray, classes: np.ndarray, sharpness: Any = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of each class's lead over the others, and the logits.

        At sharpness 1 the lead is the class's log-odds, whose gradient points as cross-entropy's does but never
        underflows. A large sharpness gives the lead over the best other class; 0 gives the class's logit alone.
        """
        arguments = self.subject.inputs.with_primary(origins.batch, unit.astype(np.float32))
        extras = [np.asarray(classes, np.int32), np.full(len(unit), sharpness, np.float32)]
        gradient, logits = self._slope([*arguments, *extras])
        return np.nan_to_num(gradient, copy=False), logits

    def _logits_at(self, weights: list[Tensor], arguments: list[Tensor]) -> Tensor:
        inputs = self.subject.inputs
        primary = self.field.differentiable(arguments[inputs.primary], ops)
        return self.subject.run(weights, inputs.with_primary(arguments, primary)).logits

    def _slope_at(self, weights: list[Tensor], arguments: list[Tensor]) -> tuple[Tensor, Tensor]:
        *batch, classes, sharpness = arguments
        inputs, marked = self.subject.inputs, ops.one_hot(classes, self.classes, dtype="float32")

        def lead(unit: Tensor) -> tuple[Tensor, Tensor]:
            logits = self._logits_at(weights, inputs.with_primary(batch, unit))
            shares = ops.stop_gradient(ops.softmax(logits * sharpness[:, None] - 1e9 * marked))
            return picked(logits, marked - shares * ops.sign(sharpness)[:, None]), logits

        return backend.gradient(lead, batch[inputs.primary])


def lead_of(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far each label's logit leads the best other one."""
    others = np.where(np.arange(logits.shape[1]) == labels[:, None], -np.inf, logits)
    return logits[np.arange(len(logits)), labels] - others.max(axis=1)


def other_classes(labels: np.ndarray, classes: int, rng: np.random.Generator) -> np.ndarray:
    return (labels + rng.integers(1, classes, len(labels))) % classes
