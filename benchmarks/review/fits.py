"""One calibration for each detector, and what each makes of each image. Both are cached, so no work is done twice."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from benchmarks.victims import BUDGET, Victim
from calibrate import calibrate_each
from guard import Calibration, Guard
from guard.files import replacing

_SAVED_EVERY = 512


@dataclass(frozen=True)
class Fit:
    name: str
    path: Path

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration.load(self.path)

    def memory(self, kind: str) -> Path:
        return self.path.with_suffix(f".{hashlib.sha256(self.path.read_bytes()).hexdigest()[:8]}.{kind}.npz")


def fitted(victim: Victim, specs: Iterable[str], data: Any = None, label: str = "", **options: Any) -> list[Fit]:
    """On the victim's calibration images, or on other `data` that `label` names. Missing ones are fitted together."""
    fits = {spec: Fit(spec.partition(":")[0], victim.cached(spec + label, 0, suffix=".joblib")) for spec in specs}
    if missing := [spec for spec, fit in fits.items() if not fit.path.exists()]:
        print(f"{victim.name}: calibrating {', '.join(missing)}", flush=True)
        found = calibrate_each(victim.model, *(data or victim.clean), detectors=missing, fpr=BUDGET, **options)
        for spec in missing:
            found[fits[spec].name].save(fits[spec].path)
    return list(fits.values())


def verdicts(victim: Victim, fits: list[Fit], sets: list[np.ndarray]) -> dict[str, list[np.ndarray]]:
    """By detector and set: each image's score, and its p-value under that detector's own calibration."""

    def read(guard: Guard, among: list[Fit], x: np.ndarray) -> list[np.ndarray]:
        verdict, found = guard.check(x), []
        for fit in among:
            scores, decision = verdict.scores[fit.name][:, None], fit.calibration.decision
            found.append(np.column_stack([scores, decision.p_values(decision.suspicion(scores, verdict.labels))]))
        return found

    return _remembered(victim, fits, sets, "verdicts", read)


def evidence(victim: Victim, fits: list[Fit], sets: list[np.ndarray]) -> dict[str, list[np.ndarray]]:
    """By detector and set: each image's evidence."""
    return _remembered(victim, fits, sets, "evidence", lambda guard, _, x: list(guard.evidence(x).values()))


def _remembered(
    victim: Victim,
    fits: list[Fit],
    sets: list[np.ndarray],
    kind: str,
    read: Callable[[Guard, list[Fit], np.ndarray], list[np.ndarray]],
) -> dict[str, list[np.ndarray]]:
    keys = [[hashlib.sha256(image.tobytes()).hexdigest()[:16] for image in x] for x in sets]
    images = {key: image for some, x in zip(keys, sets, strict=True) for key, image in zip(some, x, strict=True)}
    paths = {fit.name: fit.memory(kind) for fit in fits}
    known = {name: _recall(path) for name, path in paths.items()}
    lacking: dict[tuple[str, ...], list[str]] = {}
    for key in images:
        lacking.setdefault(tuple(name for name in known if key not in known[name]), []).append(key)
    lacking.pop((), None)
    for names, new in lacking.items():
        among = [fit for fit in fits if fit.name in names]
        guard = victim.guard(_together([fit.calibration for fit in among]), mode="monitor")
        for start in tqdm(range(0, len(new), _SAVED_EVERY), f"{victim.name}: {kind} of {len(among)} detectors"):
            some = new[start : start + _SAVED_EVERY]
            for fit, rows in zip(among, read(guard, among, np.stack([images[key] for key in some])), strict=True):
                known[fit.name] |= dict(zip(some, rows, strict=True))
                with replacing(paths[fit.name]) as file:
                    np.savez(file, keys=list(known[fit.name]), rows=list(known[fit.name].values()))
    return {name: [_stacked(rows, some) for some in keys] for name, rows in known.items()}


def _recall(path: Path) -> dict[str, np.ndarray]:
    return dict(zip(np.load(path)["keys"].tolist(), np.load(path)["rows"], strict=True)) if path.exists() else {}


def _stacked(rows: dict[str, np.ndarray], keys: list[str]) -> np.ndarray:
    return np.array([rows[key] for key in keys]).reshape(len(keys), next(iter(rows.values())).size)


def _together(calibrations: list[Calibration]) -> Calibration:
    """All detectors on one pass of the model. Only its scores and evidence mean anything."""
    decision = replace(calibrations[0].decision, knots=np.vstack([each.decision.knots for each in calibrations]))
    return replace(calibrations[0], detectors=[each.detectors[0] for each in calibrations], decision=decision)
