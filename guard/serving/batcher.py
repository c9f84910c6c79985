"""Dynamic batching: whatever arrives while the model is busy goes through it together. Nothing waits on a timer."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from guard.backend import concatenate
from guard.serving.limits import Refusal
from guard.verdict import Verdict
from guard.wrapper import Guard

_BATCH_ROWS = 64
_QUICK_SECONDS = 1e-3


@dataclass
class _Job:
    guard: Guard
    """The guard that read the request also answers it, whatever is reloaded meanwhile."""
    batch: list[np.ndarray]
    answer: asyncio.Future[Verdict]

    def __len__(self) -> int:
        return len(self.batch[0])


class Batcher:
    """Use it from one event loop. `on_batch(verdict, seconds)` sees each guarded call."""

    def __init__(self, most_waiting: int, on_batch: Callable[[Verdict, float], object] | None = None) -> None:
        self._most_waiting, self._on_batch = most_waiting, on_batch
        self._jobs: deque[_Job] = deque()
        self._waiting = 0
        self._worker: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "guard-model")
        self._quick_rows = 0.0

    def require_room(self, rows: int) -> None:
        if self._waiting and self._waiting + rows > self._most_waiting:
            raise Refusal(503, "The queue is full. Try again shortly.")

    async def check(self, guard: Guard, batch: list[np.ndarray]) -> Verdict:
        job = _Job(guard, batch, asyncio.get_running_loop().create_future())
        self.require_room(len(job))
        self._jobs.append(job)
        self._waiting += len(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await asyncio.shield(job.answer)

    async def _drain(self) -> None:
        while self._jobs:
            jobs = [self._jobs.popleft()]
            rows = len(jobs[0])
            while self._jobs and rows + len(self._jobs[0]) <= _BATCH_ROWS and jobs[0].guard is self._jobs[0].guard:
                jobs.append(self._jobs.popleft())
                rows += len(jobs[-1])
            await self._answer(jobs)
            self._waiting -= rows

    async def _answer(self, jobs: list[_Job]) -> None:
        guard, started = jobs[0].guard, time.perf_counter()
        try:
            x = guard.calibration.inputs.pack(concatenate([job.batch for job in jobs]) if jobs[1:] else jobs[0].batch)
            verdict = await self._verdict(guard, x, sum(map(len, jobs)))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].answer.set_exception(error)
            else:  # One client's input must not fail the others.
                for job in jobs:
                    await self._answer([job])
            return
        start = 0
        for job in jobs:
            job.answer.set_result(verdict[start : start + len(job)] if jobs[1:] else verdict)
            start += len(job)
        if self._on_batch:
            self._on_batch(verdict, time.perf_counter() - started)

    async def _verdict(self, guard: Guard, x: Any, rows: int) -> Verdict:
        """A call that the last one shows to be quick stays on the event loop: a thread would add half as much again."""

        def timed() -> Verdict:
            self._quick_rows, started = 0, time.perf_counter()
            verdict = guard.check(x)
            if (share := (time.perf_counter() - started) / _QUICK_SECONDS) < 1:
                self._quick_rows = rows / share
            return verdict

        if rows <= self._quick_rows:
            return timed()
        return await asyncio.get_running_loop().run_in_executor(self._thread, timed)
