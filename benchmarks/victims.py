"""The models and data under test. Calibrations and attacks are cached by their settings, so a killed run resumes."""

import hashlib
import re
import time
from collections.abc import Callable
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
from guard.files import replacing

CACHE = Path(__file__).parent / "cache"
EIGHT = "kd_bu,lid,nss,fs,magnet,dnr,sfad,nic"
BUDGET = 0.05
_UNLABELLED = ("residual", "attention")


@dataclass
class Victim:
    """NAME.keras, calibrated on the first half of NAME.npz's test set and judged on the second."""

    folder: Path
    name: str
    cache: Path = CACHE

    @property
    def model_path(self) -> Path:
        return self.folder / f"{self.name}.keras"

    @property
    def _surrogate_path(self) -> Path:
        return self.folder / f"{self.name}-surrogate.keras"

    @cached_property
    def model(self) -> keras.Model:
        return keras.saving.load_model(self.model_path, compile=False)

    @cached_property
    def surrogate(self) -> keras.Model:
        return keras.saving.load_model(self._surrogate_path, compile=False)

    @cached_property
    def _digest(self) -> str:
        """Part of every cache key, so that nothing is reused for a retrained model."""
        files = (self.model_path, self._surrogate_path)
        return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.exists())).hexdigest()[:8]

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

    @cached_property
    def training(self) -> tuple[np.ndarray, np.ndarray]:
        """The first 10,000 images that the model trained on."""
        with np.load(self.folder / f"{self.name}.npz") as stored:
            return stored["x_train"][:10_000] / np.float32(255), stored["y_train"][:10_000]

    @cached_property
    def right(self) -> np.ndarray:
        """Which of the test inputs the model gets right."""
        return self.remembered("answers", make=lambda: self.answers(self.test[0])) == self.test[1]

    @cached_property
    def kept(self) -> tuple[np.ndarray, np.ndarray]:
        """The test inputs that the model gets right."""
        return self.test[0][self.right], self.test[1][self.right]

    def as_given(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return x, None if self.name in _UNLABELLED else y

    def answers(self, x: np.ndarray) -> np.ndarray:
        return self.model.predict(x, verbose=0).argmax(axis=1) if len(x) else np.zeros(0, int)

    def remembered(self, *settings: Any, make: Callable[[], np.ndarray]) -> np.ndarray:
        if not (path := self.cached(*settings, suffix=".npy")).exists():
            with replacing(path) as file:
                np.save(file, make())
        return np.load(path)

    def cached(self, *settings: Any, suffix: str) -> Path:
        self.cache.mkdir(parents=True, exist_ok=True)
        return self.cache / (
            re.sub(r"[^\w.=-]+", "_", "-".join(map(str, (self.name, self._digest, *settings)))) + suffix
        )

    def calibration(self, detectors: str, seed: int = 0) -> Path:
        path = self.cached(detectors, seed, suffix=".joblib")
        if not path.exists():
            self.model.predict(self.clean[0][:64], verbose=0)
            started = time.perf_counter()
            self.model.predict(self.clean[0], verbose=0)
            one_pass, started = time.perf_counter() - started, time.perf_counter()
            calibrate(self.model, *self.as_given(*self.clean), detectors=detectors, fpr=BUDGET, seed=seed).save(path)
            seconds = time.perf_counter() - started
            key = {"victim": self.name, "detectors": detectors, "seed": seed}
            found = {"inputs": len(self.clean[1]), "seconds": seconds, "passes": seconds / one_pass}
            record("calibration", key, [{**found, "peak_mb": peak_megabytes()}])
        return path

    def guard(self, calibration: Calibration | Path, **options: Any) -> Guard:
        return Guard(self.model, calibration, registry=CollectorRegistry(), **options)

    def attacked(self, spec: str, limit: int) -> np.ndarray:
        """The successful 8-bit attacks on `limit` test inputs."""
        path = self.cached(spec, limit, suffix=".npz")
        if not path.exists():
            attack(self.model, *self.as_given(*self.test), spec, limit=limit).save(path)
        return np.load(path)["x"]


def only(calibration: Calibration, names: list[str]) -> Calibration:
    """Some of a calibration's detectors, to time them without fitting each again. Its threshold is not theirs."""
    kept = [at for at, name in enumerate(calibration.detector_names) if name in names]
    decision = replace(calibration.decision, knots=calibration.decision.knots[kept])
    return replace(calibration, detectors=[calibration.detectors[at] for at in kept], decision=decision)
