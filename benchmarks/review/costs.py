"""The review's Table 20 as measurements: what each detector adds in storage, fitting time and latency."""

import numpy as np
from keras import tree

from benchmarks.review.fits import fitted
from benchmarks.review.study import PUBLISHED, Study
from calibrate.latency import fastest_bare, mean_seconds

_BATCHES = {1: 96, 64: 4}


def run(study: Study) -> None:
    victim, rows = study.victim, []
    timed = {size: np.split(study.clean[: count * size], count) for size, count in _BATCHES.items()}
    bare = {size: fastest_bare(victim.model, batches[:32], rounds=2) for size, batches in timed.items()}
    for fit in fitted(victim, study.detectors):
        (saved,), stages = fit.calibration.detectors, fit.calibration.report["seconds"]
        row = {
            "detector": PUBLISHED.get(fit.name, fit.name),
            "megabytes": sum(np.asarray(part).nbytes for part in tree.flatten(saved.state)) / 1e6,
            "fit_seconds": stages[f"fit {fit.name}"],
        }
        guard = victim.guard(fit.calibration)
        for size, batches in timed.items():
            guard.check(iter(batches))  # The first second look at each number of rows is slow.
            seconds = mean_seconds({"guard": guard.warmup(size).check, "bare": bare[size]}, batches)
            row |= {f"bare_ms_{size}": 1e3 * seconds["bare"], f"ratio_{size}": seconds["guard"] / seconds["bare"]}
        rows.append(row)
    study.record("costs", rows, "detector")
