"""Heads turn evidence into one score. scikit-learn fits them; tensor arithmetic scores them."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from keras import ops

from guard.backend import Tensor, to_numpy, to_tensors

Parameters = dict[str, Any]
CLEAN, HARMLESS = "clean", "harmless"


@dataclass(frozen=True)
class Lessons:
    """The evidence that a head learns from, one row for each training example."""

    evidence: np.ndarray
    kinds: np.ndarray
    """`CLEAN`; `HARMLESS`, after a change such as JPEG; or a family of attacks."""
    held_evidence: np.ndarray
    """Of pristine inputs that the head must not train on."""
    rng: np.random.Generator
    second_evidence: np.ndarray | None = None

    @property
    def hostile(self) -> np.ndarray:
        return ~np.isin(self.kinds, (CLEAN, HARMLESS))

    @property
    def pristine(self) -> np.ndarray:
        return self.kinds == CLEAN

    @property
    def weights(self) -> np.ndarray:
        """Benign and hostile rows weigh the same in total. The mean weight is 1."""
        return np.where(self.hostile, 0.5 / self.hostile.mean(), 0.5 / (1 - self.hostile.mean()))

    def seed(self) -> int:
        return int(self.rng.integers(2**31))

    def of_rows(self, rows: np.ndarray) -> "Lessons":
        second = None if self.second_evidence is None else self.second_evidence[rows]
        return replace(self, evidence=self.evidence[rows], kinds=self.kinds[rows], second_evidence=second)

    def with_second_look(self) -> "Lessons":
        return replace(self, evidence=np.hstack([self.evidence, np.asarray(self.second_evidence)]))


class Head(ABC):
    supervised: ClassVar[bool] = False
    """Whether it needs attacked examples. Calibration makes them only then."""

    @abstractmethod
    def fit(self, lessons: Lessons) -> Parameters: ...

    @abstractmethod
    def score(self, parameters: Parameters, evidence: Tensor) -> Tensor: ...

    def evaluate(self, parameters: Parameters, evidence: np.ndarray) -> np.ndarray:
        """`score`, from arrays to an array."""
        return to_numpy(self.score(to_tensors(parameters), to_tensors(evidence)))


def fit_scaler(rows: np.ndarray, least_spread: float = 1e-4) -> Parameters:
    spread = rows.std(axis=0, dtype=np.float64)
    # A column that is constant on clean data must not blow rounding error up into a score.
    floor = 1e-3 * np.abs(rows).mean(axis=0) + least_spread
    return {"centre": rows.mean(axis=0).astype(np.float32), "gain": (1 / np.maximum(spread, floor)).astype(np.float32)}


def fit_channel_scaler(maps: np.ndarray) -> Parameters:
    """For the last axis. Nearly dead channels are not amplified into noise."""
    scaler = fit_scaler(maps.reshape(-1, maps.shape[-1]))
    return {**scaler, "gain": np.minimum(scaler["gain"], 2 * np.median(scaler["gain"]))}


def scaled(scaler: Parameters, rows: Any) -> Any:
    """Standardised rows, for arrays and tensors alike."""
    return (rows - scaler["centre"]) * scaler["gain"]


@contextmanager
def bounded_iterations() -> Iterator[None]:
    """Around a fit whose iteration limit is deliberate."""
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


@dataclass(frozen=True)
class Maximum(Head):
    """The largest column. With `standardise`, columns are first put on the scale of clean inputs."""

    standardise: bool = False

    def fit(self, lessons: Lessons) -> Parameters:
        return fit_scaler(lessons.evidence[lessons.pristine]) if self.standardise else {}

    def score(self, parameters: Parameters, evidence: Tensor) -> Tensor:
        return ops.max(scaled(parameters, evidence) if self.standardise else evidence, axis=1)


class Regression(Head):
    """The log-odds of an attack, by L2 logistic regression with a cross-validated penalty."""

    supervised = True

    def estimator(self, lessons: Lessons) -> tuple[Parameters, Any]:
        from sklearn.linear_model import LogisticRegression
        from sklearn.model_selection import GridSearchCV

        scaler = fit_scaler(lessons.evidence)
        regression = LogisticRegression(class_weight="balanced", max_iter=300)
        search = GridSearchCV(regression, {"C": np.logspace(-4, 4, 10)}, scoring="roc_auc", cv=5)
        with bounded_iterations():
            return scaler, search.fit(scaled(scaler, lessons.evidence), lessons.hostile).best_estimator_

    def fit(self, lessons: Lessons) -> Parameters:
        scaler, fitted = self.estimator(lessons)
        return {**scaler, "weights": fitted.coef_[0].astype(np.float32), "bias": float(fitted.intercept_[0])}

    def score(self, parameters: Parameters, evidence: Tensor) -> Tensor:
        return ops.sum(scaled(parameters, evidence) * parameters["weights"], axis=1) + parameters["bias"]


class Stages(Head):
    """A regression for each stage of evidence shaped (rows, stages, k). Any one stage can clear an input.

    Each stage's zero is the score that 97% of training attacks exceed.
    """

    supervised = True

    def fit(self, lessons: Lessons) -> Parameters:
        stages = []
        for rows in np.moveaxis(lessons.evidence, 1, 0):
            stage = Regression().fit(replace(lessons, evidence=rows))
            stage["bias"] -= float(np.quantile(Regression().evaluate(stage, rows[lessons.hostile]), 0.03))
            stages.append(stage)
        return {"stages": stages}

    def score(self, parameters: Parameters, evidence: Tensor) -> Tensor:
        scores = [Regression().score(stage, evidence[:, at]) for at, stage in enumerate(parameters["stages"])]
        return ops.min(ops.stack(scores, axis=1), axis=1)
