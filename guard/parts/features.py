"""Reduce layers and logits to rows of bounded width."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.run import Run, top_class

_FAR_BELOW = 1e9


def flattened(x: Tensor) -> Tensor:
    return ops.reshape(x, (-1, math.prod(x.shape[1:])))


def on_grid(x: Tensor, shape: Sequence[int], most: int) -> Tensor:
    """x averaged over the finest even grid that leaves at most `most` values in a row.

    `shape` is x's shape at calibration, so inputs of another size still give rows of the same width.
    """
    *positions, channels = shape
    side = max(positions, default=1)
    while side > 1 and channels * math.prod(min(size, side) for size in positions) > most:
        side = (side + 1) // 2
    sizes = [*(min(size, side) for size in positions), min(channels, most)]
    if len(positions) == 2 and all(x.shape[axis] % sizes[axis - 1] == 0 for axis in (1, 2)):
        window = x.shape[1] // sizes[0], x.shape[2] // sizes[1]  # Pooling is several times quicker than a mean.
        x = ops.average_pool(x, window, window, data_format="channels_last") if window != (1, 1) else x
    for axis, size in enumerate(sizes, start=1):
        x = _averaged(x, axis, size)
    return x


def layer_rows(run: Run, name: str, most: int) -> Tensor:
    """A tapped layer as flat rows of at most `most` values."""
    return flattened(on_grid(run.layers[name], run.subject.anatomy.by_name[name].shape, most))


def layer_map(run: Run, name: str, most: int) -> Tensor:
    """A tapped layer as maps of at most `most` values."""
    return as_maps(on_grid(run.layers[name], run.subject.anatomy.by_name[name].shape, most))


def as_maps(x: Tensor) -> Tensor:
    """As (rows, height, width, channels), whatever its rank."""
    return ops.reshape(x, (-1, math.prod(x.shape[1:-2]), x.shape[-2] if len(x.shape) > 2 else 1, x.shape[-1]))


def input_rows(run: Run, most: int) -> Tensor:
    """The primary input as flat rows of at most `most` values."""
    field = run.subject.inputs.field
    return flattened(on_grid(run.unit, field.image_shape or field.shape, most))


def central(images: Any, side: int) -> Any:
    """The middle of each image at full resolution, since averaging would wipe out an attack's texture."""
    top, left = (max(0, size - side) // 2 for size in images.shape[1:3])
    return images[:, top : top + side, left : left + side]


def _averaged(x: Tensor, axis: int, size: int) -> Tensor:
    length = x.shape[axis]
    if length == size:
        return x
    if length % size == 0:
        return ops.mean(ops.reshape(x, (-1, *x.shape[1:axis], size, length // size, *x.shape[axis + 1 :])), axis + 1)
    window = -(-length // size)
    cells = np.linspace(0, length - window, size).round().astype("int32")[:, None] + np.arange(window, dtype="int32")
    return _averaged(ops.take(x, cells.ravel(), axis), axis, size) if window > 1 else ops.take(x, cells.ravel(), axis)


def _positions(x: Tensor) -> tuple[int, ...]:
    return tuple(range(1, len(x.shape) - 1))


def channel_means(x: Tensor) -> Tensor:
    return ops.mean(x, axis=_positions(x)) if _positions(x) else x


def channel_summary(x: Tensor) -> Tensor:
    """Each channel's mean and maximum over positions; a plain vector as it is."""
    return ops.concatenate([channel_means(x), ops.max(x, axis=_positions(x))], axis=1) if _positions(x) else x


def random_window(shape: tuple[int, ...], side: int, rng: np.random.Generator) -> Any:
    """Slices of height and width for a random square of a batch of images."""
    return tuple(slice(start := rng.integers(max(1, size - side + 1)), start + side) for size in shape[1:3])


def soft_above(x: Tensor, edges: Tensor, ramp: float) -> Tensor:
    """On a new last axis, whether x passes each edge. A short ramp keeps rounding error from flipping the answer."""
    return ops.clip((x[..., None] - edges) / ramp, 0, 1)


def picked(values: Tensor, one_hot: Tensor) -> Tensor:
    return ops.sum(values * one_hot, axis=-1)


def is_marked(classes: Tensor, one_hot: Tensor) -> Tensor:
    """(rows, classes): 1 where the class is the row's marked one. Comparing is ten times quicker than gathering."""
    return ops.cast(ops.equal(top_class(one_hot)[:, None], ops.cast(classes, "int32")), "float32")


def best_other(values: Tensor, one_hot: Tensor) -> Tensor:
    return ops.max(values - _FAR_BELOW * one_hot, axis=-1)


def margin(values: Tensor, one_hot: Tensor) -> Tensor:
    """How far the marked class leads the best other one."""
    return picked(values, one_hot) - best_other(values, one_hot)


def squared_distances(rows: Tensor, bank: Any) -> Tensor:
    """(rows, bank). Centre both first: the expansion loses precision far from the origin."""
    products = ops.matmul(rows, ops.transpose(bank))
    return ops.relu(ops.sum(rows * rows, axis=1, keepdims=True) - 2 * products + ops.sum(bank * bank, axis=1))
