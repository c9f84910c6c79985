"""Natural scene statistics (Kherchouche, Fezza, Hamidouche and Deforges, IJCNN 2020)."""

import math
from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, State
from guard.detectors.registry import register
from guard.errors import unknown
from guard.parts.features import flattened
from guard.parts.heads import Head
from guard.parts.kernels import SupportVectors
from guard.run import Run
from guard.specs import require_range

_GRAY = np.array([0.2125, 0.7154, 0.0721], np.float32)
_WINDOW = np.exp(-0.5 * (np.arange(-3, 4) / (7 / 6)) ** 2)
_WINDOW = (np.outer(_WINDOW, _WINDOW) / _WINDOW.sum() ** 2).astype(np.float32)[..., None, None]
# The shape equation has no closed solution, so it is tabulated. Its ratio rises with the shape, towards 0.75.
_SHAPES = np.geomspace(0.05, 10, 512)
_RATIOS = np.array([math.exp(2 * math.lgamma(2 / a) - math.lgamma(1 / a) - math.lgamma(3 / a)) for a in _SHAPES])


@register
@dataclass(frozen=True)
class SceneStatistics(Detector):
    """A support vector machine on 18 statistics of the contrast-normalised gray image M = (I - mean) / (sd + 1/255):
    the asymmetric generalised Gaussians that fit M and the products of its neighbours in four directions.

    Options:
        kernel, c, gamma: The machine. The review uses kernel=sigmoid, c=10, gamma=0.01. A gamma of 0 is set from
            the data.
    """

    kernel: str = "rbf"
    c: float = 10.0
    gamma: float = 0.0
    name = "nss"
    needs_images = True
    needs = "clean images, attacks"
    cost = "two small convolutions and one SVM"

    def __post_init__(self) -> None:
        if self.kernel not in ("rbf", "sigmoid"):
            raise unknown("nss kernel", self.kernel, ("rbf", "sigmoid"))
        require_range("nss:c", self.c, 1e-6, 1e4)
        require_range("nss:gamma", self.gamma, 0, 1e6)

    @property
    def head(self) -> Head:
        return SupportVectors(self.kernel, self.c, self.gamma)

    def evidence(self, state: State, run: Run) -> Tensor:
        return scene_statistics(normalised_contrast(run.unit))


def normalised_contrast(images: Tensor) -> Tensor:
    gray = images[..., :1] if images.shape[3] == 1 else ops.matmul(images[..., :3], ops.array(_GRAY[:, None]))
    moments = ops.depthwise_conv(
        ops.concatenate([gray, gray * gray], axis=3),
        np.tile(_WINDOW, (1, 1, 2, 1)),
        padding="same",
        data_format="channels_last",
    )
    mean, square = moments[..., 0], moments[..., 1]
    detail = gray[..., 0] - mean
    # In a flat region, rounding error would otherwise decide which side of zero a value counts on.
    detail = ops.where(ops.abs(detail) < 1e-6, 0.0, detail)
    return detail / (ops.sqrt(ops.abs(square - mean * mean) + 1e-20) + 1 / 255)


def scene_statistics(contrast: Tensor) -> Tensor:
    pairs = (
        contrast[:, :, :-1] * contrast[:, :, 1:],
        contrast[:, :-1] * contrast[:, 1:],
        contrast[:, :-1, :-1] * contrast[:, 1:, 1:],
        contrast[:, 1:, :-1] * contrast[:, :-1, 1:],
    )
    moments = ops.stack([_moments(flattened(values)) for values in (contrast, *pairs)], axis=1)
    left, right, size, square = ops.unstack(moments, axis=2)
    balance = ops.sqrt((left + 1e-12) / (right + 1e-12))
    balance = ops.minimum(balance, 1 / balance)  # The formula is symmetric, and this side cannot overflow.
    ratio = size**2 / (square + 1e-12) * (balance**3 + 1) * (balance + 1) / (balance**2 + 1) ** 2
    ratio = ops.clip(ratio, _RATIOS[0], _RATIOS[-1])
    passed = ops.clip(
        (ratio[..., None] - ops.array(_RATIOS[:-1], "float32")) / ops.array(np.diff(_RATIOS), "float32"), 0, 1
    )
    shape = float(_SHAPES[0]) + ops.sum(passed * ops.array(np.diff(_SHAPES), "float32"), axis=2)
    skew = (ops.sqrt(right + 1e-20) - ops.sqrt(left + 1e-20)) * ops.sqrt(ratio)
    products = flattened(ops.stack([shape, skew, left, right], axis=2)[:, 1:])
    return ops.concatenate([shape[:, :1], (left[:, :1] + right[:, :1]) / 2, products], axis=1)


def _moments(values: Tensor) -> Tensor:
    """The mean squares of the negative and of the other values, the mean size and the mean square."""
    negative = ops.mean(ops.cast(values < 0, "float32"), axis=1)
    left, right = ops.mean(ops.relu(-values) ** 2, axis=1), ops.mean(ops.relu(values) ** 2, axis=1)
    sides = [left / ops.maximum(negative, 1e-9), right / ops.maximum(1 - negative, 1e-9)]
    return ops.stack([*sides, ops.mean(ops.abs(values), axis=1), left + right], axis=1)
