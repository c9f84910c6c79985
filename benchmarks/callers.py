"""The ways to reach a guard from outside its process: a command, and HTTP."""

import io
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection
from typing import Any

import numpy as np
import psutil


def whole_process(*command: Any) -> dict[str, float]:
    """Memory is sampled, because a child's own high-water mark starts at its parent's size."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command} failed.")
    return {"ms": 1e3 * (time.perf_counter() - started), "peak_mb": peak / 2**20}


def over_http(port: int, name: str) -> Callable[[np.ndarray], None]:
    connection = HTTPConnection("127.0.0.1", port)

    def post(x: np.ndarray) -> None:
        np.save(body := io.BytesIO(), x)
        with suppress(ConnectionError):  # Closed while the other interfaces had their turn.
            return send(body.getvalue())
        connection.close()
        send(body.getvalue())

    def send(body: bytes) -> None:
        connection.request("POST", f"/v1/models/{name}:predict", body)
        if (response := connection.getresponse()).read() and response.status not in (200, 422):
            raise RuntimeError(f"The server answered {response.status}.")

    return post
