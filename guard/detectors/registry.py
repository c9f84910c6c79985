"""Detectors by name. A calibration file holds names, never import paths."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, TypeVar

from guard.detectors.base import Detector
from guard.errors import CalibrationError, OptionError
from guard.specs import build, split_specs
from guard.verdict import INVALID

DEFAULT = "fusion"
_RESERVED = (DEFAULT, "kd_bu", "lid", "nss", "fs", "magnet", "dnr", "sfad", "nic", "mahalanobis")
"""Any other built-in name yields to a user's detector, so that a release which adds one breaks nobody."""
BUILT_IN = (
    *_RESERVED,
    *("softmax", "divergence", "logit_net", "abnormality", "regularised", "second_model", "mutual_information", "gran"),
    *("raw_input", "residual", "pca", "erase_restore", "noise_reduction", "pixel_model", "spectral"),
    *("subnetwork", "safetynet", "histogram", "pca_cascade", "raid", "knn", "influence", "context", "gmm", "ada"),
    *("evolution", "multilid", "layer_regression", "extra_class", "rce"),
)
D = TypeVar("D", bound=type[Detector])
_built_in: dict[str, type[Detector]] = {}
_own: dict[str, type[Detector]] = {}


def register(kind: D) -> D:
    """A class decorator that makes a detector known by its `name`."""
    name = getattr(kind, "name", "")
    if not name.isidentifier() or name != name.lower() or name == INVALID:
        raise OptionError(f"{kind.__name__}.name must be a lower-case identifier, not {INVALID!r}. Received: {name!r}.")
    if name in _RESERVED and not is_built_in(kind):
        raise OptionError(f"{name!r} is a built-in detector. Give {kind.__name__} another name.")
    (_built_in if is_built_in(kind) else _own)[name] = kind
    return kind


def is_built_in(kind: type[Detector]) -> bool:
    return kind.__module__ == f"guard.detectors.{kind.name}"


def variant(kind: type[Detector], name: str, **members: Any) -> Detector:
    """A registered detector that holds the user's own code, which no calibration file may."""
    return register(type(kind.__name__, (kind,), {"name": name, **members}))()


def available() -> dict[str, type[Detector]]:
    _import_all()
    return {name: _built_in[name] for name in BUILT_IN} | _own


@cache
def _import_all() -> None:
    for name in BUILT_IN:
        import_module(f"guard.detectors.{name}")
    for entry in entry_points(group="keras_guard.detectors"):
        register(entry.load())


def choose(specs: str | Detector | Iterable[str | Detector] | None) -> list[Detector]:
    """Detectors from `"fs,lid:k=20"`, or from a list of such text and instances."""
    chosen = []
    for spec in split_specs(DEFAULT if specs is None else [specs] if isinstance(specs, Detector) else specs):
        if isinstance(spec, str):
            chosen.append(build(spec, "detector", available()))
        elif isinstance(spec, Detector):
            register(type(spec))
            chosen.append(spec)
        else:
            raise OptionError(f"A detector is a name or an instance of guard.Detector. Received: {spec!r}.")
    names = [detector.name for detector in chosen]
    if not names or len(set(names)) < len(names):
        raise OptionError(f"Name at least one detector, and each only once. Received: {names}.")
    return chosen


def restore(name: str, options: dict[str, Any], *, built_in: bool) -> Detector:
    _import_all()
    kinds = _built_in if built_in or name in _RESERVED else _own
    if name not in kinds:
        raise CalibrationError(
            f"The calibration uses the detector {name!r}, which is not registered. Import the module that registers "
            "it first (--import MODULE on the command line), or upgrade keras-guard."
        )
    try:
        return kinds[name](**options)
    except TypeError as error:
        raise CalibrationError(f"The calibration's options do not suit the detector {name!r}: {error}") from error
