"""On a small model, TensorFlow spends longer between operations than in them, and XLA can halve a call.

XLA needs a second or two for each batch size, and is slower on some models. So warm-up races it at a few sizes.
"""

import timeit
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from keras import tree

from guard.backend import Arrays, Compiled, padded

_SIZES = (1, 8, 64)
_SMALL_SECONDS = 0.005  # For one row. Above it, the time between operations no longer counts.
_CLEAR_WIN = 0.9


class Raced:
    """A plain graph that hands a batch to XLA where that has proved quicker, and given the same results."""

    def __init__(self, plain: Compiled, xla: Compiled) -> None:
        self._plain, self._xla = plain, xla
        self._shapes: list[tuple[int, ...]] = []
        self._padded_size: dict[int, int] = {}

    def __call__(self, arrays: Arrays) -> Any:
        size = self._padded_size.get(len(arrays[0]))
        if size and [array.shape[1:] for array in arrays] == self._shapes:
            return padded(self._xla, arrays, size)
        return self._plain(arrays)

    def race(self, sample: Arrays, largest: int) -> bool:
        """Whether XLA won anywhere. It stops at the first size where XLA fails or loses."""
        self._shapes = [array.shape[1:] for array in sample]
        before, seconds_before = 0, _seconds(self._plain, _rows(sample, 1))
        sizes = [size for size in _SIZES if size <= largest and seconds_before < _SMALL_SECONDS]
        for size in sizes:
            batch = _rows(sample, size)
            if not self._agree(batch):
                break
            plain, xla = _seconds(self._plain, batch), _seconds(self._xla, batch)
            if xla > _CLEAR_WIN * plain:
                break
            counts = np.arange(before + 1, size + 1)
            worth_padding = np.interp(counts, [before, size], [seconds_before, plain]) > xla
            self._padded_size |= dict.fromkeys(counts[worth_padding].tolist(), size)
            before, seconds_before = size, plain
        return bool(self._padded_size)

    def _agree(self, batch: Arrays) -> bool:
        with suppress(Exception):  # XLA cannot compile every model.
            pairs = zip(tree.flatten(self._xla(batch)), tree.flatten(self._plain(batch)), strict=True)
            return all(np.allclose(found, usual, rtol=1e-3, atol=1e-3) for found, usual in pairs)
        return False


def _rows(sample: Arrays, count: int) -> Arrays:
    return [np.resize(array, (count, *array.shape[1:])) for array in sample]


def _seconds(call: Compiled, batch: Arrays) -> float:
    timer, seconds = timeit.Timer(partial(call, batch)), list[float]()
    while len(seconds) < 7 and sum(seconds) < 0.2:
        seconds.append(timer.timeit(1))
    return float(np.median(seconds))
