"""Overload a local server with good, malformed, oversized and abandoned requests, through reloads and a SIGTERM.

python -m benchmarks.overload FOLDER VICTIM
"""

import asyncio
import io
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
import numpy as np
import psutil
import typer

from benchmarks.results import record
from benchmarks.servers import GUARD, Server, running
from benchmarks.victims import Victim
from guard import Verdict

_QUEUE, _CLIENTS = 96, 64


class Siege:
    def __init__(self, server: Server, name: str, pool: np.ndarray, expected: Verdict) -> None:
        self.server, self._path, self._pool, self._expected = server, f"/v1/models/{name}:predict", pool, expected
        self.seen: Counter[str] = Counter()
        self._rng = np.random.default_rng(0)

    def _body(self, rows: np.ndarray) -> bytes:
        np.save(buffer := io.BytesIO(), self._pool[rows])
        return buffer.getvalue()

    async def honest(self, session: aiohttp.ClientSession, size: int | None = None) -> int:
        rows = self._rng.integers(len(self._pool), size=size or self._rng.integers(1, 6))
        async with session.post(self.server.url + self._path, data=self._body(rows)) as response:
            reply, expected = await response.json(), self._expected[rows]
        if response.status == 503:
            self.seen["refused"] += 1
            await asyncio.sleep(0.2)
            return 503
        found = reply.get("predictions") or [row["prediction"] for row in reply["accepted"]]
        right = reply.get("rejected", []) == np.flatnonzero(expected.rejected).tolist()
        right = right and np.allclose(np.ravel(found), expected.outputs[expected.accepted].ravel(), atol=1e-4)
        self.seen.update({"answered": 1, "inputs": len(rows), "wrong": int(not right)})
        return response.status

    async def unruly(self) -> None:
        """The abandoned whole requests hold one NaN input each, so that their count can be told apart."""
        np.save(buffer := io.BytesIO(), self._pool[:1] * np.nan)
        whole = buffer.getvalue()
        kinds = {
            "malformed": (b"{" * 999, 999),
            "oversized": (b"", 10**9),
            "cut off": (whole[:99], len(whole)),
            "abandoned": (whole, len(whole)),
        }
        for kind, (body, length) in kinds.items():
            reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
            writer.write(f"POST {self._path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode() + body)
            if kind in ("malformed", "oversized"):
                self.seen["wrong"] += (await reader.readline()).split()[1] not in (b"400", b"413", b"503")
            await asyncio.sleep(0.03)
            writer.close()
            self.seen[kind] += 1

    async def run(self, seconds: float, served: Path, good: Path) -> list[float]:
        """Returns the server's memory at each twentieth of the run."""
        end, memory = time.monotonic() + seconds, []

        async def repeat(request: Callable[[], Awaitable[object]]) -> None:
            while time.monotonic() < end:
                await request()

        async def operate() -> None:
            for step in range(20):
                await asyncio.sleep(seconds / 20)
                memory.append(psutil.Process(self.server.process.pid).memory_info().rss / 2**20)
                if step in (3, 5, 9, 13):
                    served.write_bytes(b"broken" if step == 3 else good.read_bytes())
                    self.server.process.send_signal(signal.SIGHUP)

        async with aiohttp.ClientSession() as session:
            honest = [repeat(lambda: self.honest(session)) for _ in range(_CLIENTS)]
            await asyncio.gather(operate(), repeat(self.unruly), repeat(self.unruly), *honest)
        return memory

    async def stop_under_load(self) -> int:
        """How many of 8 requests, queued just before SIGTERM, were answered."""
        async with aiohttp.ClientSession() as session:
            pending = [asyncio.create_task(self.honest(session, _QUEUE // 8)) for _ in range(8)]
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            self.server.process.terminate()
            return sum(status in (200, 422) for status in await asyncio.gather(*pending, return_exceptions=True))


def main(folder: Path, name: str, seconds: float = 600) -> None:
    victim = Victim(folder, name)
    good, pool = victim.calibration("fusion"), victim.test[0][:500]
    expected = victim.guard(good).check(pool)
    with tempfile.TemporaryDirectory() as scratch:
        served = Path(shutil.copy(good, scratch))
        with running(*GUARD, "serve", victim.model_path, served, "--port", "{port}", "--max-queue", _QUEUE) as server:
            siege = Siege(server, name, pool, expected)
            memory = asyncio.run(siege.run(seconds, served, good))
            time.sleep(2)
            invalid = server.metric("guard_inputs_total", outcome="invalid")
            found = {
                "seconds": seconds,
                **siege.seen,
                "inputs_counted": server.metric("guard_inputs_total") - invalid,
                "abandoned_counted": invalid,
                **{
                    f"reloads_{result}": server.metric("guard_reloads_total", result=result)
                    for result in ("ok", "failed")
                },
                "errors_500": server.metric("guard_http_requests_total", code="500"),
                "memory_mb": " ".join(f"{megabytes:.0f}" for megabytes in memory),
                "answered_of_8_at_sigterm": asyncio.run(siege.stop_under_load()),
                "exit_status": server.process.wait(60),
            }
    record("overload", {"victim": name}, [found])


if __name__ == "__main__":
    typer.run(main)
