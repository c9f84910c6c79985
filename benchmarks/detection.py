"""Detection and false alarms: python -m benchmarks.detection FOLDER VICTIM [--detectors ...]"""

from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy.stats import binomtest

from benchmarks.results import auroc, record
from benchmarks.victims import BUDGET, EIGHT, Victim
from calibrate import evaluate

# Each attack, and how many test images it tries. MNIST needs far larger changes than the photographs do.
CORE = {
    "mnist": {"fgsm:eps=0.25": 500, "pgd:eps=0.25": 500, "deepfool:candidates=3": 200},
    "table": {"fgsm:eps=0.1": 600, "pgd:eps=0.1": 600, "deepfool": 100},
    "other": {"fgsm:eps=8/255": 500, "pgd:eps=8/255": 300, "deepfool": 120},
}
WIDER = {
    "mnist": {
        "bim:norm=2:eps=1.5:step=0.1:steps=100": 100,
        "hca:eps=0.3125": 100,
        "square:eps=0.3": 64,
        "spatial:shift=10:angle=60": 200,
    },
    "other": {
        "pgd:eps=2/255": 100,
        "bim:norm=2:eps=0.3125:step=0.1:steps=40": 100,
        "bim:norm=1:eps=15:step=4:steps=40": 100,
        "hca:steps=40": 64,
        "autopgd:steps=20": 64,
        "momentum:steps=10": 100,
        "targeted": 64,
        "patch": 100,
        "smooth:steps=10": 100,
        "pgd:steps=10:jpeg=85": 100,
        "square:steps=100": 64,
        "spatial": 200,
    },
}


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


def main(
    folder: Path, name: str, detectors: str = "fusion", seed: int = 0, wider: bool = False, clean: int = 5000
) -> None:
    victim, kind = Victim(folder, name), name if name in CORE else "other"
    detectors = EIGHT if detectors == "eight" else detectors
    path = victim.calibration(detectors, seed)
    guard = victim.guard(path)
    usual = guard.check(victim.test[0][:clean])
    rows, aurocs = [{"inputs": "clean", **rates(usual.p_value)}], []
    for spec, limit in (CORE[kind] | WIDER.get(kind, {}) if wider else CORE[kind]).items():
        verdict = guard.check(victim.attacked(spec, limit))
        rows.append({"inputs": spec, **rates(verdict.p_value), "auroc": auroc(-usual.p_value, -verdict.p_value)})
        each = {detector: auroc(usual.scores[detector], scores) for detector, scores in verdict.scores.items()}
        aurocs.append({"inputs": spec, "count": len(verdict), **each})
    if wider:
        x, y = (part[:1000] for part in victim.test)
        for change in evaluate(victim.model, path, x, y, attacks=[], limit=None).harmless:
            rows.append({"inputs": f"harmless {change.name}", **rates(change.p_values)})
    record("rates", {"victim": name, "detectors": detectors, "seed": seed}, rows)
    if detectors == EIGHT:
        record("auroc", {"victim": name}, aurocs)


if __name__ == "__main__":
    typer.run(main)
