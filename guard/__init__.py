"""Detect and reject adversarial inputs to a Keras model: `model = Guard(model, "guard.joblib")`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from guard.errors import CalibrationError, DataError, GuardError, ModelError, OptionError, Rejected

if TYPE_CHECKING:
    from guard.calibration import Calibration
    from guard.detectors.base import Detector
    from guard.detectors.registry import register
    from guard.verdict import Verdict
    from guard.wrapper import Guard

__all__ = [
    "Calibration",
    "CalibrationError",
    "DataError",
    "Detector",
    "Guard",
    "GuardError",
    "ModelError",
    "OptionError",
    "Rejected",
    "Verdict",
    "register",
]

# Importing Keras takes seconds, which `guard --help` must not pay.
_HOMES = {
    "Calibration": "guard.calibration",
    "Detector": "guard.detectors.base",
    "Guard": "guard.wrapper",
    "Verdict": "guard.verdict",
    "register": "guard.detectors.registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'guard' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
