"""Adaptive noise reduction (Liang, Li, Su, Li, Shi and Wang, IEEE TDSC 2018)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, State
from guard.detectors.registry import register
from guard.parts.features import margin
from guard.parts.squeezers import convolved, stepped
from guard.run import Run

_CROSS = np.add.outer(np.arange(7) == 3, np.arange(7) == 3).astype(np.float32) / 13


@register
@dataclass(frozen=True)
class NoiseReduction(Detector):
    """Minus the predicted class's margin on a filtered copy: above zero, the class changed.

    An image with under 4 bits of entropy is cut to 2 levels, and one under 5 bits to 4. Any other is cut to 6 and
    smoothed with a cross, each value then taking the version that is nearer to the original.
    """

    name = "noise_reduction"
    needs_images = True
    needs = "clean images"
    cost = "one more pass"

    def evidence(self, state: State, run: Run) -> Tensor:
        bits = _entropy(run.unit)[:, None, None, None]
        width = ops.where(bits < 4, 128.0, ops.where(bits < 5, 64.0, 43.0))
        coarse = stepped(run.unit, ops.floor((ops.round(run.unit * 255) + 0.5) / width) * width / 255)
        smooth = convolved(coarse, _CROSS)
        nearer = ops.logical_and(bits >= 5, ops.abs(smooth - run.unit) < ops.abs(coarse - run.unit) - 1e-4)
        return -margin(run.rerun([ops.where(nearer, smooth, coarse)])[0], run.predicted)[:, None]


def _entropy(images: Tensor) -> Tensor:
    """Of each channel's levels, averaged, in bits. About a thousand pixels are enough to tell."""
    stride = max(1, min(images.shape[1:3]) // 32)
    levels = ops.cast(ops.clip(ops.round(images[:, ::stride, ::stride] * 255), 0, 255), "int32")
    shares = ops.mean(ops.one_hot(levels, 256, dtype="float32"), axis=(1, 2))
    return -ops.mean(ops.sum(shares * ops.log2(shares + 1e-12), axis=2), axis=1)
