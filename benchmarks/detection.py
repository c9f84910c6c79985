"""The default on what the review never tested: python -m benchmarks.detection FOLDER VICTIM"""

from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy.stats import binomtest

from benchmarks.results import record
from benchmarks.review.rows import DATASETS
from benchmarks.victims import BUDGET, Victim
from calibrate import evaluate
from guard.decision import rows_needed

_BEYOND = ("autopgd:steps=20", "momentum:steps=10", "targeted", "pgd:steps=10:jpeg=85")
_SMOOTH = ("smooth:steps=10", "smooth:steps=10:luminance=true")
# For victims other than the review's: each attack, and how many test inputs it tries.
_ON_TABLES = {"fgsm:eps=0.1": 600, "pgd:eps=0.1": 600, "deepfool": 100}
_PLAIN = {
    "table": _ON_TABLES,
    "tumours": _ON_TABLES,
    "resnet50": {"pgd:eps=4/255:steps=10": 80},
    "other": {"pgd:eps=8/255": 400},
}


def beyond(victim: Victim) -> dict[str, np.ndarray]:
    """Successful attacks, by spec. MNIST needs far larger changes than photographs do."""
    size = ":eps=0.25" if victim.name == "mnist" else ""
    specs = [*(spec + size for spec in (*_BEYOND, *_SMOOTH)), "patch"]
    return {spec: victim.attacked(spec, 64 if victim.name == "tiny-imagenet" else 100) for spec in specs}


def rates(p_values: np.ndarray) -> dict[str, Any]:
    hits = int((p_values <= BUDGET).sum())
    low, high = binomtest(hits, len(p_values)).proportion_ci()
    return {
        "count": len(p_values),
        "at_5": hits / len(p_values),
        "low": low,
        "high": high,
        "at_1": (p_values <= 0.01).mean(),
    }


def main(folder: Path, name: str, seed: int = 0, clean: int = 5000, changed: int = 1000) -> None:
    """False alarms are counted on `clean` test inputs, and on `changed` ones after each harmless change."""
    victim = Victim(folder, name)
    path = victim.calibration("fusion", seed)
    guard, plain = victim.guard(path), _PLAIN.get(name, _PLAIN["other"])
    attacked = beyond(victim) if name in DATASETS else {spec: victim.attacked(spec, n) for spec, n in plain.items()}
    sets = {"clean": victim.test[0][:clean], **attacked}
    rows = [{"inputs": title, **rates(guard.check(x).p_value)} for title, x in sets.items() if len(x)]
    if changed:
        x, y = victim.as_given(*(part[:changed] for part in victim.test))
        for change in evaluate(victim.model, path, x, y, attacks=[], limit=None).harmless:
            rows.append({"inputs": f"harmless {change.name}", **rates(change.p_values)})
    if len(guard.calibration.decision.clean) < rows_needed(0.01):
        rows = [{**row, "at_1": np.nan} for row in rows]
    record("rates", {"victim": name, "seed": seed}, rows)


if __name__ == "__main__":
    typer.run(main)
