"""The contract as checks that any detector must pass.

trial = Trial(MyDetector(), calibrate, model, x, y)
for check in CHECKS:
    check(trial)
"""

import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np
from prometheus_client import CollectorRegistry

from guard.backend import to_numpy
from guard.calibration import Calibration
from guard.detectors.base import Detector
from guard.files import PathLike
from guard.hooks import walk
from guard.run import snapshot
from guard.wrapper import Guard

_FRESH_ROWS = 32


class Trial:
    """One detector on a small model with one input. `calibrate` is `calibrate.calibrate`.

    The checks score the first 32 rows of x, and calibrate on the rest: a few hundred are enough.
    """

    def __init__(
        self,
        detector: Detector | str,
        calibrate: Callable[..., Calibration],
        model: keras.Model,
        x: np.ndarray,
        y: np.ndarray | None = None,
    ) -> None:
        self.model, self.fresh, self.model_before = model, x[:_FRESH_ROWS], model_state(model)
        rest = x[_FRESH_ROWS:], None if y is None else y[_FRESH_ROWS:]
        self.calibrate = lambda: calibrate(model, *rest, detectors=[detector], fpr=0.05, report=False, verbose=False)

    @cached_property
    def calibration(self) -> Calibration:
        return self.calibrate()

    @cached_property
    def guard(self) -> Guard:
        return self.guard_with(self.calibration)

    def guard_with(self, calibration: Calibration | PathLike) -> Guard:
        return Guard(self.model, calibration, registry=CollectorRegistry())

    def scores(self, x: np.ndarray, guard: Guard | None = None) -> np.ndarray:
        (scores,) = (guard or self.guard).check(x).scores.values()
        return scores

    def expect_usual(self, found: np.ndarray, message: str) -> None:
        usual = self.scores(self.fresh)
        np.testing.assert_allclose(found, usual, rtol=1e-3, atol=2e-3 * usual.std(), err_msg=message)


def model_state(model: keras.Model) -> list[Any]:
    """Weights, seeds, flags, activations and attributes: all that a guard must leave alone."""
    layers = [
        (path, layer.trainable, vars(layer).get("activation"), sorted({"call", "quantized_call"} & set(vars(layer))))
        for path, layer in walk(model)
    ]
    return [layers, [value.tobytes() for value in to_numpy(snapshot(model))]]


def check_scores_vary(trial: Trial) -> None:
    scores = trial.scores(trial.fresh)
    assert scores.shape == (len(trial.fresh),), f"Expected one score for each input. Received: {scores.shape}."
    assert scores.std() > 0, "Every input got the same score."


def check_independent_of_batch(trial: Trial) -> None:
    alone = np.concatenate([trial.scores(row[None]) for row in trial.fresh])
    trial.expect_usual(alone, "A score depends on the input's companions.")


def check_independent_of_order(trial: Trial) -> None:
    trial.expect_usual(trial.scores(trial.fresh[::-1])[::-1], "A score depends on the input's place in its batch.")


def check_unaffected_by_invalid_companions(trial: Trial) -> None:
    poisoned = np.concatenate([np.full(trial.fresh[:3].shape, np.nan), trial.fresh])
    trial.expect_usual(trial.scores(poisoned)[3:], "NaN in one input changed another's score.")


def check_same_after_save_and_load(trial: Trial) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trial.calibration.save(Path(folder, "guard.joblib"))
        loaded = trial.guard_with(Path(folder, "guard.joblib"))
    trial.expect_usual(trial.scores(trial.fresh, loaded), "Saving and loading changed the scores.")


def check_repeatable(trial: Trial) -> None:
    again = trial.guard_with(trial.calibrate())
    trial.expect_usual(trial.scores(trial.fresh, again), "The same seed gave other scores. Draw from reference.rng.")


def check_finite_on_constant_inputs(trial: Trial) -> None:
    levels = np.linspace(trial.fresh.min(), trial.fresh.max(), 3).astype(trial.fresh.dtype)
    constant = np.stack([np.full_like(trial.fresh[0], level) for level in levels])
    assert np.isfinite(trial.scores(constant)).all(), "A constant input got NaN or infinity."


def check_model_untouched(trial: Trial) -> None:
    trial.scores(trial.fresh)
    assert model_state(trial.model) == trial.model_before, "Calibrating or scoring changed the model."


CHECKS: tuple[Callable[[Trial], None], ...] = (
    check_scores_vary,
    check_independent_of_batch,
    check_independent_of_order,
    check_unaffected_by_invalid_companions,
    check_same_after_save_and_load,
    check_repeatable,
    check_finite_on_constant_inputs,
    check_model_untouched,
)
