"""The `deployed` protocol: one default calibration for each detector, equal budgets, unseen 8-bit images."""

from typing import Any

import numpy as np

from benchmarks.review.cells import Judged, cell, record_cells
from benchmarks.review.fits import fitted, verdicts
from benchmarks.review.study import Study

BUDGETS = (1, 5, 10)


def images_of(study: Study) -> list[np.ndarray]:
    return [study.clean, *(found.eight_bit.x for found in study.sets.values())]


def cells_of(study: Study, detector: str, found: list[np.ndarray]) -> list[dict[str, Any]]:
    """From a score and a p-value for each of `images_of`."""
    cells = []
    for budget in BUDGETS:
        clean, *attacked = (Judged(each[:, 0], each[:, 1] <= budget / 100) for each in found)
        cells += [cell(row, detector, clean, each, budget) for row, each in zip(study.sets, attacked, strict=True)]
    return cells


def run(study: Study) -> None:
    found = verdicts(study.victim, fitted(study.victim, study.detectors), images_of(study))
    record_cells(study, "deployed", [each for name in found for each in cells_of(study, name, found[name])])
