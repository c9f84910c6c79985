"""A calibration: everything that `Guard` needs besides the model, as plain data."""

from dataclasses import dataclass, fields
from typing import Any

import keras
import numpy as np

from guard import storage
from guard.anatomy import Anatomy
from guard.decision import Decision
from guard.detectors.base import Detector
from guard.detectors.registry import is_built_in, restore
from guard.errors import CalibrationError, ModelError
from guard.files import PathLike
from guard.fingerprint import Fingerprint
from guard.inputs import Inputs
from guard.run import Subject
from guard.schema import Mismatch, from_plain, to_plain
from guard.scorer import Fitted, Scorer


@dataclass(frozen=True, eq=False)
class SavedDetector:
    name: str
    options: dict[str, Any]
    state: dict[str, Any]

    @classmethod
    def of(cls, detector: Detector, state: dict[str, Any]) -> "SavedDetector":
        return cls(detector.name, detector.options, {**state, "built_in": is_built_in(type(detector))})

    def restored(self) -> Fitted:
        return Fitted(restore(self.name, self.options, built_in=self.state.get("built_in") is True), self.state)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Made by `calibrate.calibrate`. It derives from the calibration data, and is as secret as a key."""

    fpr: float
    inputs: Inputs
    anatomy: Anatomy
    fingerprint: Fingerprint
    detectors: list[SavedDetector]
    decision: Decision
    seen: np.ndarray
    """A hash of each calibration input, so that evaluation can leave it out."""
    class_names: list[str] | None
    report: dict[str, Any]
    """What calibration measured: false alarms, detection on held-out inputs, latency and timings."""

    def save(self, path: PathLike) -> None:
        storage.write(path, to_plain(self))

    @classmethod
    def load(cls, path: PathLike) -> "Calibration":
        content = storage.read(path, [field.name for field in fields(cls)])
        try:
            return from_plain(cls, content, "")
        except Mismatch as error:
            raise CalibrationError(f"{path} {error}. Run `guard calibrate` again.") from None

    @property
    def detector_names(self) -> list[str]:
        return [saved.name for saved in self.detectors]

    def scorer(self, model: keras.Model, *, xla: bool = False) -> Scorer:
        """The compiled detectors beside a snapshot of `model`, which must be the model that was calibrated."""
        require_model(model)
        fitted = [saved.restored() for saved in self.detectors]
        self.fingerprint.verify(model, self.inputs)
        return Scorer(Subject(model, self.inputs, self.anatomy), fitted, xla=xla)

    def summary(self) -> dict[str, Any]:
        """Plain values, as `guard inspect --json` prints them. No fitted number is among them."""
        shown = ("kind", "shape", "dtype", "pixels")
        return {
            "format_version": storage.VERSION,
            "fpr": self.fpr,
            "detectors": {saved.name: saved.options for saved in self.detectors},
            "layers": list(dict.fromkeys(name for saved in self.detectors for name in saved.state.get("layers", ()))),
            "inputs": [{name: getattr(field, name) for name in shown} for field in self.inputs.fields],
            "output_kind": self.anatomy.output_kind,
            "classes": self.anatomy.classes,
            "weights_fingerprint": self.fingerprint.weights,
            **self.report,
        }

    def __repr__(self) -> str:
        return f"Calibration(detectors={self.detector_names}, fpr={self.fpr:g})"


def as_calibration(calibration: Calibration | PathLike) -> Calibration:
    if isinstance(calibration, Calibration):
        return calibration
    if not isinstance(calibration, str) and not hasattr(calibration, "__fspath__"):
        raise CalibrationError(f"Expected a Calibration or its file's path. Received: {type(calibration).__name__}.")
    return Calibration.load(calibration)


def require_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise ModelError(
            f"Expected a Keras 3 model. Received: {type(model).__name__}. Load a file with keras.saving.load_model; "
            "for a Guard, pass its .model."
        )
