"""What `Guard.check` costs against the fastest compiled bare model: python -m benchmarks.cost FOLDER VICTIM"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

from benchmarks.results import record
from benchmarks.victims import Victim
from calibrate.latency import measure_cost
from guard import Calibration


def one_pass(calibration: Calibration) -> Calibration:
    """The default without its second look, to time `fusion:share=0` with no new fit. Its threshold is not its own."""
    (saved,) = calibration.detectors
    state = {key: value for key, value in saved.state.items() if key != "look"}
    return replace(calibration, detectors=[replace(saved, state=state)])


def main(folder: Path, name: str = typer.Argument("cifar10"), inputs: int = 1280) -> None:
    victim = Victim(folder, name)
    whole = Calibration.load(victim.calibration("fusion"))
    clean, hostile = victim.test[0][:inputs], victim.attacked("fgsm:eps=8/255", max(64, inputs // 4))
    trials = [("default", "clean", whole, clean), ("one pass", "clean", one_pass(whole), clean)]
    trials.append(("default", "hostile", whole, np.resize(hostile, (max(len(hostile), 64), *clean.shape[1:]))))
    rows = []
    for form, traffic, calibration, x in trials:
        guard = victim.guard(calibration)
        rows += [{"form": form, "traffic": traffic, **measure_cost(guard, x, size)} for size in (1, 64)]
    record("cost", {"victim": name}, rows)


if __name__ == "__main__":
    typer.run(main)
