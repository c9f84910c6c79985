"""Large calibrations and long service: python -m benchmarks.scale calibration|threads FOLDER VICTIM"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import typer
from prometheus_client import CollectorRegistry

from benchmarks.callers import whole_process
from benchmarks.results import record
from benchmarks.servers import GUARD
from benchmarks.victims import Victim
from guard import Guard

app = typer.Typer()


@app.command()
def calibration(folder: Path, name: str, counts: str = "5000,50000", pixels: str = "0-1") -> None:
    """Time and memory of `guard calibrate` on that many images: the training set, or failing that the test set."""
    stored, rows = np.load(folder / f"{name}.npz"), []
    with tempfile.TemporaryDirectory() as scratch:
        data, model = Path(scratch, "x.npy"), Victim(folder, name).model_path
        for count in map(int, counts.split(",")):
            np.save(data, stored["x_train" if "x_train" in stored else "x_test"][:count].astype(np.uint8))
            command = ("calibrate", model, data, "-o", Path(scratch, "out"), "--pixels", pixels)
            rows.append({"inputs": count, **whole_process(*GUARD, *command)})
    record("scale", {"victim": name}, rows)


@app.command()
def threads(folder: Path, name: str, calls: int = 100_000) -> None:
    """Calls of 1 to 8 inputs from eight threads."""
    victim, registry = Victim(folder, name), CollectorRegistry()
    pool, path = victim.test[0][:600], victim.calibration("fusion")
    expected, guard = victim.guard(path).check(pool).labels, Guard(victim.model, path, name=name, registry=registry)

    def work(seed: int) -> np.ndarray:
        rng, totals = np.random.default_rng(seed), np.zeros(3, int)
        for _ in range(calls // 80):
            rows = rng.integers(len(pool), size=rng.integers(1, 9))
            totals += len(rows), (expected[rows] < 0).sum(), (guard.check(pool[rows]).labels != expected[rows]).sum()
        return totals

    totals, memory = np.zeros(3, int), []
    with ThreadPoolExecutor(8) as workers:
        for tenth in range(10):
            totals += sum(workers.map(work, range(8 * tenth, 8 * tenth + 8)))
            memory.append(f"{psutil.Process().memory_info().rss / 2**20:.0f}")
    counted = {
        f"counted_{outcome}": registry.get_sample_value("guard_inputs_total", {"model": name, "outcome": outcome})
        for outcome in ("accepted", "rejected")
    }
    found = dict(zip(("inputs", "rejected", "wrong"), totals, strict=True))
    record("threads", {"victim": name}, [{"calls": calls, **found, **counted, "memory_mb": " ".join(memory)}])


if __name__ == "__main__":
    app()
