"""Carlini and Wagner's bounded L-infinity attack, in the line-search form that the review ran and ART has dropped."""

import numpy as np

from calibrate.attacks.target import Origins, Target, lead_of

_TRIES = 5  # Halvings, or doublings, of the rate in each step.
_SHARP = 1e3
_SMALLEST_RATE = 1e-8


def line_searched(target: Target, origins: Origins, eps: float, steps: int, rate: float, margin: float) -> np.ndarray:
    """Lower the label's lead until it trails by `margin`. Each value is a tanh between its bounds, so none is cut."""
    low = np.maximum(origins.unit - eps, np.minimum(origins.unit, 0))
    span = np.minimum(origins.unit + eps, np.maximum(origins.unit, 1)) - low
    angles = np.arctanh((2 * (origins.unit - low) / span - 1) * (1 - 1e-6))

    def unit_at(rows: np.ndarray, angles: np.ndarray) -> np.ndarray:
        return low[rows] + span[rows] * (np.tanh(angles) + 1) / 2

    def loss_at(rows: np.ndarray, angles: np.ndarray) -> np.ndarray:
        logits = target.logits(origins[rows], unit_at(rows, angles))
        return np.maximum(lead_of(logits, origins.labels[rows]) + margin, 0)

    every = np.arange(len(origins))
    losses, rates = loss_at(every, angles), np.full(len(origins), rate)
    for _ in range(steps):
        if not len(rows := np.flatnonzero((losses > 0) & (rates > _SMALLEST_RATE))):
            break
        start, direction = angles.copy(), np.zeros_like(angles)
        gradient, _ = target.slope(origins[rows], unit_at(rows, start[rows]), origins.labels[rows], _SHARP)
        direction[rows] = -gradient * span[rows] * (1 - np.tanh(start[rows]) ** 2) / 2
        for attempt in range(1 + _TRIES):
            trial = start[rows] + origins[rows].per_row(rates[rows]) * direction[rows]
            found = loss_at(rows, trial)
            better = found < losses[rows]
            angles[rows[better]], losses[rows[better]] = trial[better], found[better]
            # A rate that works at once is doubled while that helps. Any other is halved until it works.
            if attempt == 0:
                growing = np.isin(every, rows[better])
            goes_on = (better == growing[rows]) & (losses[rows] > 0)
            rates[rows] *= np.where(better, np.where(goes_on, 2, 1), 0.5)
            if not len(rows := rows[goes_on]):
                break
    return unit_at(every, angles)
