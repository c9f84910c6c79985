"""From scores to p-values under one false-alarm budget. Nothing else thresholds.

Each detector's score becomes a *surprise*, about -log of the share of clean inputs that score higher. It keeps
growing past the clean range, so it never saturates. The largest surprise is the input's suspicion, and its p-value
is its rank among clean inputs that no fitting saw.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from guard.errors import DataError, OptionError

_SHARES = np.array([1.0, 0.5, 0.25, 0.1, 0.05, 0.02])
"""The shares of clean inputs above each knot of the surprise curve."""


def check_budget(fpr: float) -> None:
    if not isinstance(fpr, Real) or not 0 < float(fpr) < 1:
        raise OptionError(f"fpr is a share between 0 and 1, such as 0.01 for 1%. Received: {fpr!r}.")


def rows_needed(fpr: float) -> int:
    """The fewest threshold inputs on which a p-value can reach `fpr`."""
    return math.ceil(1 / fpr - 1e-9) - 1


@dataclass(frozen=True, eq=False)
class Decision:
    knots: np.ndarray
    """(detectors, knots): rising clean scores, at which the surprise is -log of `_SHARES`."""
    allowances: np.ndarray
    """For each predicted class, what is taken off the suspicion."""
    clean: np.ndarray
    """The sorted suspicions of the threshold inputs."""

    @classmethod
    def fit(
        cls, held_scores: np.ndarray, known_scores: np.ndarray, known_labels: np.ndarray, classes: int
    ) -> "Decision":
        """The scale, from clean inputs that no head trained on, and allowances from all clean fitting inputs."""
        knots = np.quantile(held_scores.astype(np.float64), 1 - _SHARES, axis=0).T
        # Ties would make a slope infinite.
        least_step = 1e-3 * np.maximum(knots[:, -1:] - knots[:, :1], 1e-2 * np.abs(knots[:, -1:]) + 1e-6)
        steps = np.maximum(np.diff(knots, axis=1), least_step)
        knots = np.concatenate([knots[:, :1], knots[:, :1] + np.cumsum(steps, axis=1)], axis=1)
        even = cls(knots.astype(np.float32), np.zeros(classes, np.float32), np.zeros(0, np.float32))
        return replace(even, allowances=_allowances(even.suspicion(known_scores, known_labels), known_labels, classes))

    def with_threshold(self, scores: np.ndarray, labels: np.ndarray) -> "Decision":
        return replace(self, clean=np.sort(self.suspicion(scores, labels)))

    def surprise(self, scores: Any, xp: Any = np) -> Any:
        """`xp` is NumPy or `keras.ops`."""
        starts, low, high, slopes = map(xp.array, self._ramps)
        return xp.sum(xp.minimum(xp.maximum(scores - starts, low), high) * slopes, axis=0)

    def suspicion(self, scores: Any, labels: Any, xp: Any = np) -> Any:
        return xp.max(self.surprise(scores, xp), axis=1) - xp.take(self.allowances, labels)

    def p_values(self, suspicion: Any, xp: Any = np) -> Any:
        below = xp.searchsorted(self.clean, suspicion, side="left")
        return (1 + len(self.clean) - below) / (len(self.clean) + 1)

    def threshold(self, fpr: float) -> float:
        """A suspicion above this has p <= fpr."""
        return float(self.clean[-self._rank(fpr)])

    def interval(self, fpr: float) -> tuple[float, float]:
        """Where the true false-alarm rate lies, with 95% confidence, on traffic like the calibration data."""
        from scipy.special import betaincinv

        rank = self._rank(fpr)
        low, high = betaincinv(rank, len(self.clean) + 1 - rank, [0.025, 0.975])
        return float(low), float(high)

    def _rank(self, fpr: float) -> int:
        check_budget(fpr)
        count = len(self.clean)
        rank = int(np.count_nonzero(np.arange(1, count + 1) / (count + 1) <= fpr))
        if rank == 0:
            raise DataError(
                f"A budget of {fpr:g} needs at least {rows_needed(fpr):,} threshold inputs, and this calibration has "
                f"{count:,}. Raise fpr to {1 / count:.2g}, or calibrate on {rows_needed(fpr) / count:.1f}x the data."
            )
        return rank

    @cached_property
    def _ramps(self) -> tuple[np.ndarray, ...]:
        """The curve as a sum of ramps: one below the first knot, one between each pair, and one for the tail.

        Each part is (ramps, 1, detectors): NumPy is slow to sum over a short last axis.
        """
        knots, levels = self.knots, -np.log(_SHARES)
        widths = np.maximum(np.diff(knots, axis=1), np.finfo(np.float32).tiny)
        inner = np.diff(levels) / widths
        tail = (levels[-1] - levels[-3]) / widths[:, -2:].sum(axis=1, keepdims=True)
        zero, far = np.zeros_like(tail), np.full_like(tail, 1e20)
        ramps = (
            [knots[:, :1], knots],
            [-far, np.zeros_like(knots)],
            [zero, widths, far],
            [inner[:, :1], inner, tail],
        )
        return tuple(np.concatenate(parts, axis=1).T[:, None].astype(np.float32, "C") for parts in ramps)


def _allowances(suspicion: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Level the classes that look suspicious when clean, as rare ones do, so that they do not take every alarm."""
    from scipy.stats import binom

    allowances = np.zeros(classes, np.float32)
    usual = np.quantile(suspicion, 0.9)
    for label in np.unique(labels):
        own = suspicion[labels == label]
        # An allowance also helps attacks on that class: grant it only on proof of three times the usual rate.
        if binom.sf(np.count_nonzero(own > usual) - 1, len(own), 0.3) < 0.05 / classes**0.5:
            allowances[label] = np.quantile(own, 0.9) - usual
    return allowances
