"""Divide the calibration data, so that no input serves two purposes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from guard.decision import rows_needed
from guard.errors import DataError

FEWEST_ROWS = 200
_FEWEST_FIT_ROWS = 100
_THRESHOLD_SHARE, _REPORT_SHARE = 0.38, 0.06
# Past these sizes, more data only sharpens the threshold, which costs one pass.
_MOST_FIT_ROWS, _MOST_REPORT_ROWS = 7000, 400
_REFERENCE_SHARE, _HELD_SHARE = 0.36, 0.11


@dataclass(frozen=True)
class Splits:
    """Row numbers for each purpose. They must not overlap."""

    fit: Sequence[int] | np.ndarray
    """What the detectors learn from."""
    threshold: Sequence[int] | np.ndarray
    """What p-values are ranked against."""
    report: Sequence[int] | np.ndarray = ()
    """What is attacked to predict detection."""


@dataclass(frozen=True)
class Rows:
    reference: np.ndarray
    """Banks, means and other clean statistics."""
    training: np.ndarray
    """The heads' examples. Disjoint from the reference, so that no head sees in-sample distances."""
    held: np.ndarray
    """Gates, and the common scale of the detectors."""
    threshold: np.ndarray
    report: np.ndarray


def divide(hashes: np.ndarray, fpr: float, splits: Splits | None, rng: np.random.Generator) -> Rows:
    if splits is None:
        fit, threshold, report = _at_random(hashes, fpr, rng)
    else:
        fit, threshold, report = _as_given(hashes, fpr, splits)
    cuts = np.round(len(fit) * np.cumsum([_REFERENCE_SHARE, _HELD_SHARE])).astype(int)
    reference, held, training = np.split(rng.permutation(fit), cuts)
    return Rows(reference, training, held, np.sort(threshold), np.sort(report))


def _at_random(hashes: np.ndarray, fpr: float, rng: np.random.Generator) -> list[np.ndarray]:
    distinct = rng.permutation(np.unique(hashes, return_index=True)[1])
    count = len(distinct)
    fit = min(int(count * (1 - _THRESHOLD_SHARE - _REPORT_SHARE)), _MOST_FIT_ROWS)
    report = min(int(count * _REPORT_SHARE), _MOST_REPORT_ROWS)
    if count < FEWEST_ROWS or count - fit - report < rows_needed(fpr):
        by_share = math.ceil(rows_needed(fpr) / _THRESHOLD_SHARE)
        needed = max(FEWEST_ROWS, min(by_share, rows_needed(fpr) + _MOST_FIT_ROWS + _MOST_REPORT_ROWS))
        duplicates = f" ({len(hashes) - count:,} more are duplicates)" if count < len(hashes) else ""
        raise DataError(
            f"Too little data: a budget of {fpr:g} needs at least {needed:,} different inputs, and there are "
            f"{count:,}{duplicates}. Bring more data" + (", or raise fpr." if count >= FEWEST_ROWS else ".")
        )
    return [distinct[:fit], distinct[fit + report :], distinct[fit : fit + report]]


def _as_given(hashes: np.ndarray, fpr: float, splits: Splits) -> list[np.ndarray]:
    parts = []
    for name, fewest in (("fit", _FEWEST_FIT_ROWS), ("threshold", rows_needed(fpr)), ("report", 0)):
        rows = np.asarray(getattr(splits, name))
        if rows.size and (rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= len(hashes)):
            raise DataError(f"splits.{name} must list row numbers from 0 to {len(hashes) - 1}.")
        rows = rows.astype(int)
        parts.append(rows[np.unique(hashes[rows], return_index=True)[1]])
        if len(parts[-1]) < fewest:
            raise DataError(
                f"Too little data: splits.{name} needs {fewest} different inputs, and has {len(parts[-1])}."
            )
    used = hashes[np.concatenate(parts)]
    if shared := len(used) - len(np.unique(used)):
        raise DataError(
            f"{shared} inputs are in two splits, as the same row or as duplicates. Splits must not overlap."
        )
    return parts
