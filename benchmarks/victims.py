"""The models and data under test. Calibrations and attacks are cached by their settings, so a killed run resumes."""

import re
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
from prometheus_client import CollectorRegistry

from benchmarks.results import peak_megabytes, record
from calibrate import attack, calibrate
from guard import Calibration, Guard

CACHE = Path(__file__).parent / "cache"
EIGHT = "kd_bu,lid,nss,fs,magnet,dnr,sfad,nic"
BUDGET = 0.05


@dataclass
class Victim:
    """NAME.keras, calibrated on the first half of NAME.npz's test set and judged on the second."""

    folder: Path
    name: str

    @property
    def model_path(self) -> Path:
        return self.folder / f"{self.name}.keras"

    @cached_property
    def model(self) -> keras.Model:
        return keras.saving.load_model(self.model_path, compile=False)

    @cached_property
    def _halves(self) -> list[tuple[np.ndarray, np.ndarray]]:
        with np.load(self.folder / f"{self.name}.npz") as stored:
            x, y = stored["x_test"], stored["y_test"]
        x = x / np.float32(255) if x.dtype == np.uint8 else x.astype(np.float32)
        return list(zip(np.array_split(x, 2), np.array_split(y, 2), strict=True))

    @property
    def clean(self) -> tuple[np.ndarray, np.ndarray]:
        return self._halves[0]

    @property
    def test(self) -> tuple[np.ndarray, np.ndarray]:
        return self._halves[1]

    def cached(self, *settings: Any, suffix: str) -> Path:
        CACHE.mkdir(exist_ok=True)
        return CACHE / (re.sub(r"[^\w.=-]+", "_", "-".join(map(str, (self.name, *settings)))) + suffix)

    def calibration(self, detectors: str, seed: int = 0) -> Path:
        path = self.cached(detectors, seed, suffix=".joblib")
        if not path.exists():
            self.model.predict(self.clean[0][:64], verbose=0)
            started = time.perf_counter()
            self.model.predict(self.clean[0], verbose=0)
            one_pass, started = time.perf_counter() - started, time.perf_counter()
            calibrate(self.model, *self.clean, detectors=detectors, fpr=BUDGET, seed=seed).save(path)
            seconds = time.perf_counter() - started
            key = {"victim": self.name, "detectors": detectors, "seed": seed}
            found = {"inputs": len(self.clean[1]), "seconds": seconds, "passes": seconds / one_pass}
            record("calibration", key, [{**found, "peak_mb": peak_megabytes()}])
        return path

    def guard(self, calibration: Calibration | Path) -> Guard:
        return Guard(self.model, calibration, registry=CollectorRegistry())

    def attacked(self, spec: str, limit: int) -> np.ndarray:
        """The successful 8-bit attacks on `limit` test inputs."""
        path = self.cached(spec, limit, suffix=".npz")
        if not path.exists():
            attack(self.model, *self.test, spec, limit=limit).save(path)
        return np.load(path)["x"]


def only(calibration: Calibration, names: list[str]) -> Calibration:
    """Some of a calibration's detectors, to time them without fitting each again. Its threshold is not theirs."""
    kept = [at for at, name in enumerate(calibration.detector_names) if name in names]
    decision = replace(calibration.decision, knots=calibration.decision.knots[kept])
    return replace(calibration, detectors=[calibration.detectors[at] for at in kept], decision=decision)
