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
_LEAST_COMPILE_SECONDS = 0.01


class Raced:
    """A plain graph that hands a batch to XLA where that has proved quicker, and given the same results."""

    def __init__(self, plain: Compiled, xla: Compiled) -> None:
        self._plain, self._xla = plain, xla
        self._shapes: list[tuple[int, ...]] = []
        self._padded_size: dict[int, int] = {}
        self._unfit = False  # Remembered, since XLA would not compile again for inputs that it has met.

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
            self._unfit = self._unfit or not self._can_stand_in(batch)
            if self._unfit:
                break
            plain, xla = _seconds(self._plain, batch), _seconds(self._xla, batch)
            if xla > _CLEAR_WIN * plain:
                break
            counts = np.arange(before + 1, size + 1)
            worth_padding = np.interp(counts, [before, size], [seconds_before, plain]) > xla
            self._padded_size |= dict.fromkeys(counts[worth_padding].tolist(), size)
            before, seconds_before = size, plain
        return bool(self._padded_size)

    def _can_stand_in(self, batch: Arrays) -> bool:
        """Where a shape in the model depends on the input's values, XLA compiles again for every new input."""
        other = [np.where(array > 0, array - 1, array + 1).astype(array.dtype) for array in batch]
        with suppress(Exception):  # XLA cannot compile every model.
            found = tree.flatten(self._xla(batch))
            recompiles = _seconds(self._xla, other, 1) > _seconds(self._plain, other) + _LEAST_COMPILE_SECONDS
            pairs = zip(found, tree.flatten(self._plain(batch)), strict=True)
            return not recompiles and all(np.allclose(*pair, rtol=1e-3, atol=1e-3) for pair in pairs)
        return False


def _rows(sample: Arrays, count: int) -> Arrays:
    return [np.resize(array, (count, *array.shape[1:])) for array in sample]


def _seconds(call: Compiled, batch: Arrays, calls: int = 7) -> float:
    timer, seconds = timeit.Timer(partial(call, batch)), list[float]()
    while len(seconds) < calls and sum(seconds) < 0.2:
        seconds.append(timer.timeit(1))
    return float(np.median(seconds))
