"""Ties a calibration to one model: its weights, and its answers on a probe."""

import hashlib
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops, tree

from guard.backend import to_numpy
from guard.errors import CalibrationError
from guard.inputs import Field, Inputs
from guard.run import apply_model


@dataclass(frozen=True, eq=False)
class Fingerprint:
    weights: str
    answers: np.ndarray
    """Catches what weights do not show, such as another activation or preprocessing step."""
    tolerance: float

    @classmethod
    def of(cls, model: keras.Model, inputs: Inputs) -> "Fingerprint":
        exact = all(layer.dtype_policy.name in ("float32", "float64") for layer in model._flatten_layers())
        answers, weights = _answers_and_digest(model, inputs)
        return cls(weights, answers, 0.01 if exact else 0.1)

    def verify(self, model: keras.Model, inputs: Inputs) -> None:
        remedy = "Load the model that was calibrated, or recalibrate with `guard calibrate`."
        try:
            answers, weights = _answers_and_digest(model, inputs)
        except Exception as error:  # Whatever a model raises on inputs that it was not built for.
            raise CalibrationError(
                f"This calibration belongs to another model, one that takes inputs of shape "
                f"{[tuple(field.shape) for field in inputs.fields]}. {remedy}"
            ) from error
        if weights != self.weights:
            raise CalibrationError(f"This calibration belongs to other weights: the fingerprints differ. {remedy}")
        allowed = self.tolerance * np.abs(self.answers).max()
        if answers.shape != self.answers.shape or not np.allclose(answers, self.answers, rtol=0, atol=allowed):
            raise CalibrationError(
                "This calibration belongs to another model: the weights match, but the answers do not. An activation "
                f"or a preprocessing step has changed. {remedy}"
            )


def _answers_and_digest(model: keras.Model, inputs: Inputs) -> tuple[np.ndarray, str]:
    x = inputs.pack([ops.convert_to_tensor(probe(field)) for field in inputs.fields])
    outputs = tree.flatten(to_numpy(apply_model(model, x)))
    answers = np.concatenate([np.ravel(output)[:4096].astype(np.float32) for output in outputs])
    # Sorted, because freezing a layer can reorder `model.weights`.
    digests = sorted(hashlib.sha256(ops.convert_to_numpy(weight.value).tobytes()).digest() for weight in model.weights)
    return np.nan_to_num(answers), hashlib.sha256(b"".join(digests)).hexdigest()


def probe(field: Field) -> np.ndarray:
    """Two fixed patterns. They use no random generator, whose stream a later NumPy could change."""
    shape = (2, *(field.image_shape or field.shape))
    steps = np.arange(np.prod(shape), dtype=np.int64).reshape(shape)
    unit = ((steps * steps // 97 + steps * 7) % 256 / 255).astype(np.float32)
    if field.kind == "tokens":
        unit *= (field.vocabulary or 2) - 1
    return field.as_delivered(unit, unit)
