"""Projected gradient descent with a setting for each row, which ART cannot express."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from calibrate.attacks.target import Origins, Target


def norms(x: np.ndarray, order: float) -> np.ndarray:
    """Each row's norm, shaped to broadcast against x, and never zero."""
    size = np.linalg.norm(x.reshape(len(x), -1), order, axis=1)
    return np.maximum(size, 1e-20).astype(np.float32).reshape(-1, *[1] * (x.ndim - 1))


def steepest(gradient: np.ndarray, order: float) -> np.ndarray:
    """A step of norm 1 along the gradient. In L1 it is the dense step that the review used."""
    return np.sign(gradient) if order == np.inf else gradient / norms(gradient, order)


@dataclass(frozen=True)
class Descent:
    """`radius`, `step`, `momentum` and `sharpness` are one number, or one for each row."""

    order: float
    radius: Any
    step: Any
    momentum: Any = 0.0
    sharpness: Any = 1.0
    goals: np.ndarray | None = None
    """The class to reach. Where it is the row's own label, any other will do."""
    direction: Callable[[np.ndarray], np.ndarray] | None = None
    """From the gradient to a step, in place of the steepest one."""

    def path(self, target: Target, origins: Origins, steps: int, start: Any = 0.0) -> Iterator[np.ndarray]:
        """The changed inputs after each step."""
        radius, step, momentum = map(origins.per_row, (self.radius, self.step, self.momentum))
        goals = origins.labels if self.goals is None else self.goals
        towards = origins.per_row(np.where(goals == origins.labels, -1, 1))
        low, high = np.minimum(origins.unit, 0), np.maximum(origins.unit, 1)
        unit, velocity = np.clip(origins.unit + start, low, high), np.zeros_like(origins.unit)
        for _ in range(steps):
            gradient = towards * target.slope(origins, unit, goals, self.sharpness)[0]
            velocity = momentum * velocity + gradient / norms(gradient, 1)
            change = unit - origins.unit + step * (self.direction or self._steepest)(velocity)
            if self.order == np.inf:
                change = np.clip(change, -radius, radius)
            else:
                change *= np.minimum(1, radius / norms(change, self.order))
            unit = np.clip(origins.unit + change, low, high)
            yield unit

    def end(self, target: Target, origins: Origins, steps: int, start: Any = 0.0) -> np.ndarray:
        unit = origins.unit
        for unit in self.path(target, origins, steps, start):  # noqa: B007
            pass
        return unit

    def _steepest(self, gradient: np.ndarray) -> np.ndarray:
        return steepest(gradient, self.order)


def smoothed(sigma: float, *, luminance: bool) -> Callable[[np.ndarray], np.ndarray]:
    """Steps that hold only low frequencies, and optionally no colour."""

    def direction(gradient: np.ndarray) -> np.ndarray:
        blurred = gaussian_filter(gradient.mean(axis=3, keepdims=True) if luminance else gradient, (0, sigma, sigma, 0))
        return blurred / norms(blurred, np.inf)

    return direction


def square_masks(shape: tuple[int, ...], shares: Any, rng: np.random.Generator) -> np.ndarray:
    """For each image, a square at a random place that covers its share of the area."""
    count, height, width, _ = shape
    masks = np.zeros((count, height, width, 1), np.float32)
    for mask, share in zip(masks, np.broadcast_to(shares, count), strict=True):
        side = int(np.clip(round(np.sqrt(share * height * width)), 1, min(height, width)))
        top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
        mask[top : top + side, left : left + side] = 1
    return masks


def patched(target: Target, origins: Origins, shares: Any, steps: int, rng: np.random.Generator) -> np.ndarray:
    masks = square_masks(origins.unit.shape, shares, rng)
    descent = Descent(np.inf, 1.0, max(0.05, 1.5 / steps), 0.5, direction=lambda gradient: np.sign(gradient) * masks)
    return descent.end(target, origins, steps)
