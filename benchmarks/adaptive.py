"""Attackers who know the guard: python -m benchmarks.adaptive FOLDER VICTIM [--other-seed 1]"""

from pathlib import Path

import typer

from benchmarks.results import record
from benchmarks.victims import Victim
from calibrate import evaluate


def main(folder: Path, name: str, limit: int = 32, other_seed: int = 0) -> None:
    """With `other_seed`, a second attacker holds a calibration made from the same data with that seed."""
    victim = Victim(folder, name)
    x, y = (part[:limit] for part in victim.test)
    other = victim.calibration("fusion", other_seed) if other_seed else None
    found = evaluate(victim.model, victim.calibration("fusion"), x, y, attacks=[], adaptive=True, other=other).summary()
    rows = [
        {"attacker": row["name"], "tried": row["tried"], "fooled": row["count"], "rejected": row["rejected"]}
        for row in found["detection"]
    ]
    record("adaptive", {"victim": name}, rows)


if __name__ == "__main__":
    typer.run(main)
