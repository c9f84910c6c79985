"""What `Guard.check` costs against the fastest compiled bare model: python -m benchmarks.cost FOLDER VICTIM"""

from pathlib import Path

import numpy as np
import typer

from benchmarks.results import record
from benchmarks.victims import Victim
from calibrate.latency import measure_cost


def main(folder: Path, name: str = typer.Argument("cifar10"), detectors: str = "fusion", inputs: int = 1280) -> None:
    victim = Victim(folder, name)
    guard = victim.guard(victim.calibration(detectors))
    traffic = {"clean": victim.test[0][:inputs], "hostile": victim.attacked("fgsm:eps=8/255", min(500, inputs))}
    rows = [
        {"traffic": kind, **measure_cost(guard, np.resize(x, (max(len(x), 64), *x.shape[1:])), size)}
        for kind, x in traffic.items()
        for size in (1, 64)
    ]
    record("cost", {"victim": name, "detectors": detectors}, rows)


if __name__ == "__main__":
    typer.run(main)
