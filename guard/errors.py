"""Every error that a user can cause."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from guard.verdict import Verdict


class GuardError(Exception):
    """The base of all errors that a user can cause. The message names the cause and the remedy."""


class CalibrationError(GuardError):
    """A calibration is unreadable, or does not belong to the model."""


class DataError(GuardError):
    """Data is unreadable, too scarce, or not what the model takes."""


class ModelError(GuardError):
    """A model cannot be loaded or guarded."""


class OptionError(GuardError):
    """An option has an unknown name or an unusable value."""


class Rejected(GuardError):
    """`Guard.predict` withheld its answer. `verdict` covers the whole batch, accepted inputs included."""

    def __init__(self, message: str, verdict: Verdict) -> None:
        super().__init__(message)
        self.verdict = verdict

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.verdict)


def unknown(what: str, name: str, choices: Iterable[str]) -> OptionError:
    """The error for a wrong name: it offers the closest name and the valid ones."""
    valid = list(choices)
    closest = get_close_matches(name.lower()[:100], valid, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return OptionError(f"Unknown {what} {name!r}.{hint} Valid names: {', '.join(valid) or 'none'}.")
