"""Notices traffic that is valid, yet unlike what the guard was calibrated for."""

import logging

import numpy as np
from prometheus_client import Counter

from guard.inputs import Field

logger = logging.getLogger("guard")


class MismatchWatch:
    """Logs each kind of mismatch once. It never changes a verdict."""

    def __init__(self, field: Field, name: str, underscaled: Counter) -> None:
        self._field, self._name, self._underscaled = field, name, underscaled
        self._told: set[str] = set()
        self._streak = 0
        self._watches_scale = field.kind == "image" and field.pixels != "0-1"
        # On -1-1, one bright photograph lies within 0 to 1 too. On 0-255, only a black one does.
        self._streak_needed = 1 if self._watches_scale and field.scale.bounds[1] > 100 else 32

    def observe(self, batch: np.ndarray) -> None:
        if self._field.free_axes and list(batch.shape[1:]) != self._field.shape:
            self.tell_once(
                "size",
                f"inputs of shape {batch.shape[1:]} arrived, but the false-alarm budget was measured at "
                f"{tuple(self._field.shape)}. Resize them, or calibrate at the size that you serve",
            )
        if self._watches_scale:
            rows = batch.reshape(len(batch), -1)
            highest = rows.max(axis=1)
            inside = (highest <= 1) & (highest > 0)
            count = int((rows[inside].min(axis=1) >= 0).sum()) if inside.any() else 0
            self._streak = self._streak + count if 2 * count > len(batch) else 0
            self._underscaled.inc(count)
            if self._streak >= self._streak_needed:
                self.tell_once(
                    "scale",
                    f"images on the 0-1 scale arrived, but the model takes the {self._field.pixels} scale. "
                    "Its answers are unreliable until the caller's scaling is fixed",
                )

    def tell_once(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            logger.warning("Guard %r: %s.", self._name, message)
