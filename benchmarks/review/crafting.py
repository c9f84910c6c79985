"""The attacked images of each row. They are crafted once, unrounded, and serve both protocols."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.review.rows import Row
from benchmarks.victims import Victim
from calibrate import attack
from guard.files import replacing

_ENOUGH_SUCCESSES, _MOST_GROWTH = 2, 8


@dataclass(frozen=True)
class AttackSet:
    """The attacks that fool the victim."""

    x: np.ndarray
    source: np.ndarray
    """Each one's original, as a row of `Victim.kept`."""
    tried: int

    def summary(self, victim: Victim) -> dict[str, Any]:
        change = (self.x - victim.kept[0][self.source]).reshape(len(self.x), victim.kept[0][0].size)
        orders = {"l0": 0, "l1": 1, "l2": 2, "linf": np.inf}
        sizes = {name: np.median(np.linalg.norm(change, n, axis=1)) for name, n in orders.items() if len(change)}
        return {"tried": self.tried, "successful": len(self.x), "success": 100 * len(self.x) / self.tried, **sizes}


@dataclass(frozen=True)
class Crafted:
    exact: AttackSet
    eight_bit: AttackSet


def crafted(victim: Victim, row: Row) -> Crafted:
    """At least `row.images` tries, doubled while hardly any succeed at 8 bits. A larger earlier run is kept."""
    pieces: list[dict[str, np.ndarray]] = []
    tried, most = 0, min(_MOST_GROWTH * row.images, len(victim.kept[1]))
    while True:
        scarce = sum(each["survives"].sum() for each in pieces) < _ENOUGH_SUCCESSES
        wanted = min(max(row.images, 2 * tried * scarce), most)
        if wanted <= tried and not _path(victim, row.threat, row.spec, tried).exists():
            break
        pieces.append(piece(victim, row.threat, row.spec, tried, wanted))
        tried = int(pieces[-1]["stop"])
    x, source, survives = (np.concatenate([each[key] for each in pieces]) for key in ("x", "source", "survives"))
    return Crafted(AttackSet(x, source, tried), AttackSet(eight_bit(x[survives]), source[survives], tried))


def eight_bit(x: np.ndarray) -> np.ndarray:
    return np.round(x * 255) / np.float32(255)


def piece(victim: Victim, threat: str, spec: str, start: int, stop: int) -> dict[str, np.ndarray]:
    """The successful attacks on some of the kept images, and whether each survives rounding."""
    if not (path := _path(victim, threat, spec, start)).exists():
        print(f"{victim.name}: {threat}-box {spec} on images {start} to {stop}", flush=True)
        x, y = (part[start:stop] for part in victim.kept)
        surrogate = victim.surrogate if threat == "gray" else None
        found = attack(victim.model, x, y, spec, pixels="0-1", surrogate=surrogate, rounded=False, seed=start)
        survives = victim.answers(eight_bit(found.x)) != found.y
        with replacing(path) as file:
            np.savez(file, x=found.x, source=start + found.source, survives=survives, stop=stop)
    return dict(np.load(path))


def _path(victim: Victim, threat: str, spec: str, start: int) -> Path:
    return victim.cached(threat, spec, f"from {start}", suffix=".npz")
