"""What the guard says about each input of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import tree

from guard.backend import concatenate

INVALID = "invalid"


@dataclass(frozen=True, eq=False)
class Verdict:
    """One row for each input. In monitor mode `rejected` marks the flagged rows, and nothing is withheld."""

    rejected: np.ndarray
    outputs: Any
    """The model's outputs, in its own structure; the guard's `fill` where rejected."""
    labels: np.ndarray
    """The predicted class; -1 where rejected."""
    p_value: np.ndarray
    """The share of clean inputs that look at least this suspicious; 0 where invalid."""
    scores: dict[str, np.ndarray]
    """Each detector's raw score, higher being more suspicious; NaN where invalid."""
    reasons: np.ndarray
    """The detector that weighed most, or "invalid"; "" where accepted."""

    @property
    def accepted(self) -> np.ndarray:
        return ~self.rejected

    def __len__(self) -> int:
        return len(self.rejected)

    def __bool__(self) -> bool:
        raise TypeError("A verdict has one row for each input. Test verdict.rejected.any() or verdict.accepted[i].")

    def __getitem__(self, rows: Any) -> "Verdict":
        """The verdict on some rows: a slice, a mask or indices."""
        rows = [rows] if isinstance(rows, int | np.integer) else rows
        return Verdict(**tree.map_structure(lambda column: column[rows], vars(self)))

    @classmethod
    def join(cls, verdicts: Sequence["Verdict"]) -> "Verdict":
        return verdicts[0] if len(verdicts) == 1 else cls(**concatenate([vars(verdict) for verdict in verdicts]))
