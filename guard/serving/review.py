"""Keep rejected inputs for a person to look at: `Guard(..., on_reject=ReviewFolder("rejected"))`."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from guard.errors import OptionError
from guard.files import PathLike, replacing
from guard.verdict import Verdict

_MOST_FILES = 10_000


class ReviewFolder:
    """One .npz for each batch with rejections, which `guard check` reads. The oldest go when the folder is full.

    The inputs are your users' data, so the folder and its files are private. Give each process its own folder.
    """

    def __init__(self, folder: PathLike, max_bytes: int = 100 * 2**20) -> None:
        self._folder, self._max_bytes, self._lock = Path(folder), max_bytes, threading.Lock()
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OptionError(f"Cannot make the review folder {folder}: {error.strerror}.") from error
        self._files = deque((path, path.stat().st_size) for path in sorted(self._folder.glob("rejected-*-*.npz")))
        self._bytes = sum(size for _, size in self._files)

    def __call__(self, inputs: Any, verdict: Verdict) -> None:
        named = inputs if isinstance(inputs, Mapping) else {"x": inputs}
        if isinstance(inputs, list):
            named = {f"arr_{at}": part for at, part in enumerate(inputs)}
        # As floats, since a file of integers would be read back as 8-bit images, and rescaled.
        with np.errstate(over="ignore"):
            named = {name: part.astype(np.float32 if part.ndim > 3 else np.float64) for name, part in named.items()}
        fitting = int(self._max_bytes * len(verdict) / (sum(part.nbytes for part in named.values()) + 4096))
        if not fitting:
            return
        path = self._folder / f"rejected-{time.time_ns()}-{uuid.uuid4().hex[:6]}.npz"
        with self._lock:
            with replacing(path) as file:
                np.savez(file, **{name: part[:fitting] for name, part in named.items()})
            self._files.append((path, path.stat().st_size))
            self._bytes += self._files[-1][1]
            while self._bytes > self._max_bytes or len(self._files) > _MOST_FILES:
                oldest, size = self._files.popleft()
                oldest.unlink(missing_ok=True)
                self._bytes -= size
