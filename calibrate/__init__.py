"""The offline half of keras-guard: fit a calibration, make attacks, and measure detection."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calibrate.attacks.runner import attack
    from calibrate.comparing import compare
    from calibrate.evaluation import evaluate
    from calibrate.pipeline import calibrate, calibrate_each
    from calibrate.refreshing import refresh
    from calibrate.splits import Splits

__all__ = ["Splits", "attack", "calibrate", "calibrate_each", "compare", "evaluate", "refresh"]

# Importing Keras takes seconds, which `guard --help` must not pay.
_HOMES = {
    "Splits": "splits",
    "attack": "attacks.runner",
    "calibrate": "pipeline",
    "calibrate_each": "pipeline",
    "compare": "comparing",
    "evaluate": "evaluation",
    "refresh": "refreshing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'calibrate' has no attribute {name!r}")
    return getattr(import_module(f"calibrate.{_HOMES[name]}"), name)
