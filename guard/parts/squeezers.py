"""Filters that take fine detail out of images in unit space."""

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.inputs import levels_of


def edge_padded(images: Tensor, before: int, after: int) -> Tensor:
    """Height and width extended by repeating the outermost pixels."""
    for axis in (1, 2):
        size = images.shape[axis]
        images = ops.take(images, np.clip(np.arange(-before, size + after, dtype="int32"), 0, size - 1), axis)
    return images


def bit_depth(unit: Tensor, bits: int) -> Tensor:
    """Its gradient is the identity's, so that an adaptive attack is not flattered by a zero one."""
    return ops.stop_gradient(ops.round(unit * (2**bits - 1)) / (2**bits - 1)) + (unit - ops.stop_gradient(unit))


def median_2x2(images: Tensor) -> Tensor:
    """The third smallest of each pixel and its upper, left and upper-left neighbours."""
    padded = edge_padded(images, 1, 0)
    larger, smaller = ops.maximum(padded[:, :-1], padded[:, 1:]), ops.minimum(padded[:, :-1], padded[:, 1:])
    return ops.maximum(
        ops.minimum(larger[:, :, :-1], larger[:, :, 1:]), ops.maximum(smaller[:, :, :-1], smaller[:, :, 1:])
    )


def non_local_means(images: np.ndarray, strength: float = 2) -> np.ndarray:
    """OpenCV's filter, with patches of 3 and a search window of 13. It has no tensor form."""
    import cv2

    denoised = np.empty_like(images)
    for row, levels in enumerate(levels_of(images)):
        if levels.shape[2] == 3:
            filtered = cv2.fastNlMeansDenoisingColored(levels, None, strength, strength, 3, 13)
        else:
            filtered = cv2.fastNlMeansDenoising(levels, None, strength, 3, 13)
        denoised[row] = filtered.reshape(levels.shape) / 255
    return denoised


def is_two_tone(images: np.ndarray) -> bool:
    """Whether most pixels are near black or white, as in scans and drawings."""
    return bool((np.abs(images - 0.5) > 0.4).mean() > 0.75)
