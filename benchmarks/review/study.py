"""One data set's part of a run: which rows and detectors, on how many images, and where the results go."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.results import merge
from benchmarks.review.crafting import Crafted, crafted
from benchmarks.review.rows import Row, rows_of
from benchmarks.victims import Victim

PUBLISHED = {
    "kd_bu": "KD+BU",
    "lid": "LID",
    "nss": "NSS",
    "fs": "FS",
    "magnet": "MagNet",
    "dnr": "DNR",
    "sfad": "SFAD",
    "nic": "NIC",
}
"""The review's eight, and how it spells them."""
_CLEAN_IMAGES = {"mnist": 2000, "svhn": 2000, "cifar10": 1000, "tiny-imagenet": 1000}


@dataclass(frozen=True)
class Study:
    victim: Victim
    detectors: list[str]
    results: Path
    figures: Path
    attacks: list[str] | None = None
    """Rows such as `FGSM(8)`, families such as `FGSM`, or threats such as `gray`. None is all of them."""
    most_images: int | None = None

    @property
    def name(self) -> str:
        return self.victim.name

    @property
    def rows(self) -> list[Row]:
        every = [replace(row, images=min(row.images, self.most_images or row.images)) for row in rows_of(self.name)]
        return [row for row in every if not self.attacks or {row.name, row.family, row.threat} & set(self.attacks)]

    @cached_property
    def sets(self) -> dict[Row, Crafted]:
        return {row: crafted(self.victim, row) for row in self.rows}

    @property
    def clean(self) -> np.ndarray:
        """Test images on which to count false alarms, right or wrong as production would see them."""
        return self.victim.test[0][: _CLEAN_IMAGES[self.name]]

    @property
    def kept(self) -> np.ndarray:
        """Those of them that the model gets right, which are all that the review counts."""
        return self.clean[self.victim.right[: len(self.clean)]]

    def record(self, name: str, rows: list[dict[str, Any]], *key: str) -> None:
        found = pd.DataFrame([{"dataset": self.name, **row} for row in rows])
        merge(self.results / f"{name}.csv", found, ["dataset", *key])
