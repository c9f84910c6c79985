"""Each interface and each detector as a ratio to the bare model: python -m benchmarks.interfaces FOLDER VICTIM"""

import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
import typer
from prometheus_client import CollectorRegistry

from benchmarks.results import record
from benchmarks.review.fits import fitted
from benchmarks.servers import GUARD, running
from benchmarks.victims import Victim
from calibrate.latency import bare_calls, mean_seconds
from guard import Guard
from guard.export import export
from guard.specs import split_specs

_BARE_COMMAND = """
import sys, keras, numpy
keras.saving.load_model(sys.argv[1], compile=False).predict(numpy.load(sys.argv[2]), verbose=0)
"""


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


def main(folder: Path, name: str, others: str = "", sizes: str = "1,64,1024", inputs: int = 256) -> None:
    """`others` names more detectors. Small batches are repeated over `inputs` inputs."""
    victim = Victim(folder, name)
    path, started = victim.calibration("fusion"), time.perf_counter()
    guard = Guard(victim.model, path, fill=0, registry=CollectorRegistry()).warmup()
    rows: list[dict[str, Any]] = [{"interface": "Guard().warmup()", "ms": 1e3 * (time.perf_counter() - started)}]
    calls: dict[str, Callable[[Any], Any]] = {"predict": guard.predict, "check": guard.check}
    calls |= {
        f"check, {fit.name}": victim.guard(fit.calibration).check for fit in fitted(victim, split_specs([others]))
    }
    limits = ("--max-batch", 1024, "--max-body-mb", 1024)
    with tempfile.TemporaryDirectory() as scratch:
        export(victim.model, path, Path(scratch, "1"))
        exported = tf.saved_model.load(f"{scratch}/1")
        calls["export"] = lambda x: exported.serve(x)["labels"].numpy()
        started = time.perf_counter()
        with running(*GUARD, "serve", victim.model_path, path, "--port", "{port}", *limits) as server:
            resident = psutil.Process(server.process.pid).memory_info().rss / 2**20
            rows.append(
                {
                    "interface": "guard serve, until ready",
                    "ms": 1e3 * (time.perf_counter() - started),
                    "peak_mb": resident,
                }
            )
            calls["HTTP"] = over_http(server.port, name)
            for size in map(int, sizes.split(",")):
                count = int(np.clip(inputs // size, 1, 1024))
                batches = np.split(np.resize(victim.test[0], (size * count, *victim.test[0].shape[1:])), count)
                bare = bare_calls(victim.model, batches[0])
                seconds = mean_seconds(calls | bare, batches)
                fastest = min(seconds.pop(form) for form in bare)
                rows.append({"interface": "bare", "batch": size, "ms": 1e3 * fastest, "ratio": 1})
                rows += [
                    {"interface": it, "batch": size, "ms": 1e3 * took, "ratio": took / fastest}
                    for it, took in seconds.items()
                ]
                np.save(data := Path(scratch, "x.npy"), batches[0])
                script = whole_process(sys.executable, "-c", _BARE_COMMAND, victim.model_path, data)
                command = whole_process(*GUARD, "check", victim.model_path, path, data)
                rows.append({"interface": "bare script", "batch": size, **script, "ratio": 1})
                rows.append(
                    {"interface": "guard check", "batch": size, **command, "ratio": command["ms"] / script["ms"]}
                )
    record("interfaces", {"victim": name}, rows)


if __name__ == "__main__":
    typer.run(main)
