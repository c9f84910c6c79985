"""Progress bars on standard error, and a record of where the time went."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


class Progress:
    def __init__(self, verbose: bool = True) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._verbose = verbose

    def over(self, items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
        total = len(items) if isinstance(items, Sized) else total
        # A log file keeps every redraw, and cannot move its cursor between bars.
        pace = {"mininterval": 0.2} if sys.stderr.isatty() else {"mininterval": 20, "maxinterval": 60, "position": 0}
        layout = "{desc}: {percentage:3.0f}%|{bar:24}| {elapsed}<{remaining}" if total else None
        return tqdm(items, title, total, leave=False, delay=1, bar_format=layout, disable=not self._verbose, **pace)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - started
