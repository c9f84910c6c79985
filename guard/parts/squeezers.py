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


def stepped(unit: Tensor, coarse: Tensor) -> Tensor:
    """`coarse`, with the identity's gradient, so that an adaptive attack is not flattered by a zero one."""
    return ops.stop_gradient(coarse) + (unit - ops.stop_gradient(unit))


def bit_depth(unit: Tensor, bits: int) -> Tensor:
    return stepped(unit, ops.round(unit * (2**bits - 1)) / (2**bits - 1))


def convolved(images: Tensor, window: np.ndarray) -> Tensor:
    """Each channel by itself, at the same size."""
    kernel = np.tile(window[..., None, None], (1, 1, images.shape[3], 1)).astype(np.float32)
    reach = len(window) // 2
    return ops.depthwise_conv(edge_padded(images, reach, reach), kernel, data_format="channels_last")


def blurred(images: Tensor, sigma: float) -> Tensor:
    reach = int(np.ceil(2 * sigma))
    bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigma) ** 2)
    return convolved(images, np.outer(bell, bell) / bell.sum() ** 2)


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
