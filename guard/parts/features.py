"""Reduce layers and logits to rows of bounded width."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.run import Run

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


def picked(values: Tensor, one_hot: Tensor) -> Tensor:
    return ops.sum(values * one_hot, axis=-1)


def best_other(values: Tensor, one_hot: Tensor) -> Tensor:
    return ops.max(values - _FAR_BELOW * one_hot, axis=-1)


def margin(values: Tensor, one_hot: Tensor) -> Tensor:
    """How far the marked class leads the best other one."""
    return picked(values, one_hot) - best_other(values, one_hot)


def squared_distances(rows: Tensor, bank: Any) -> Tensor:
    """(rows, bank). Centre both first: the expansion loses precision far from the origin."""
    products = ops.matmul(rows, ops.transpose(bank))
    return ops.relu(ops.sum(rows * rows, axis=1, keepdims=True) - 2 * products + ops.sum(bank * bank, axis=1))
