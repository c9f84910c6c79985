"""32 clients sending single images as JSON: python -m benchmarks.throughput FOLDER VICTIM"""

import asyncio
import json
import sys
import time
from itertools import cycle
from pathlib import Path

import aiohttp
import numpy as np
import typer

from benchmarks.results import record
from benchmarks.servers import GUARD, running
from benchmarks.victims import Victim

CLIENTS = 32


async def load(url: str, bodies: list[bytes], seconds: float) -> dict[str, float]:
    latencies, queue, started = [], cycle(bodies), time.perf_counter()

    async def client(session: aiohttp.ClientSession) -> None:
        while (sent := time.perf_counter()) < started + seconds:
            async with session.post(url, data=next(queue), headers={"content-type": "application/json"}) as response:
                if await response.read() and response.status not in (200, 422):
                    raise RuntimeError(f"{url} answered {response.status}.")
            latencies.append(1e3 * (time.perf_counter() - sent))

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    p50, p99 = np.percentile(latencies, [50, 99])
    return {
        "requests": len(latencies),
        "per_second": len(latencies) / (time.perf_counter() - started),
        "p50_ms": p50,
        "p99_ms": p99,
    }


def main(folder: Path, name: str, seconds: float = 15) -> None:
    victim = Victim(folder, name)
    bodies = [json.dumps({"instances": [image.tolist()]}).encode() for image in victim.test[0][:1000]]
    plain = (sys.executable, "-m", "uvicorn", "benchmarks.plain_app:app", "--no-access-log")
    servers = {
        "guard serve": ((*GUARD, "serve", victim.model_path, victim.calibration("fusion")), 0),
        "FastAPI, model.predict": (plain, 0),
        "FastAPI, tf.function": (plain, 1),
    }
    rows = []
    for title, (command, compiled) in servers.items():
        with running(*command, "--port", "{port}", MODEL=victim.model_path, COMPILED=compiled) as server:
            url = f"{server.url}/v1/models/{name}:predict"
            asyncio.run(load(url, bodies, 1))
            rows.append({"server": title, **asyncio.run(load(url, bodies, seconds))})
    record("throughput", {"victim": name}, rows)


if __name__ == "__main__":
    typer.run(main)
