"""The eight detectors beside a plain implementation: python -m benchmarks.against_plain FOLDER"""

from functools import partial
from pathlib import Path

import numpy as np
import typer

from benchmarks.plain import Plain, Score, predict
from benchmarks.results import record
from benchmarks.victims import EIGHT, Victim, only
from calibrate.latency import mean_seconds
from guard import Calibration


def main(folder: Path) -> None:
    victim = Victim(folder, "cifar10")
    together = Calibration.load(victim.calibration(EIGHT))
    bank = together.report["rows"]["reference"]
    plain = Plain(victim.model, victim.clean[0][:bank], victim.clean[1][:bank], together.anatomy.chosen)
    scores: dict[str, Score] = {name: getattr(plain, name)() for name in together.detector_names}

    def plainly(names: list[str], x: np.ndarray) -> object:
        answers = predict(victim.model, x)
        return [scores[name](x, answers) for name in names]

    rows = []
    for names, size, count in [*(([name], 1, 16) for name in scores), (list(scores), 1, 8), (list(scores), 64, 2)]:
        guard = victim.guard(only(together, names))
        batches = np.split(victim.test[0][: size * count], count)
        seconds = mean_seconds({"guard": guard.check, "plain": partial(plainly, names)}, batches)
        times = {f"{name}_ms": 1e3 * value for name, value in seconds.items()}
        name = names[0] if len(names) == 1 else "eight"
        rows.append(
            {"detector": name, "batch": size, "calls": count, **times, "speedup": seconds["plain"] / seconds["guard"]}
        )
    record("against_plain", {"victim": victim.name}, rows)


if __name__ == "__main__":
    typer.run(main)
