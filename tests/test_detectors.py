"""The contract suite on every built-in detector, and what each must detect."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.metrics import roc_auc_score

from calibrate import calibrate
from calibrate.intake import take_in
from calibrate.progress import Progress
from guard import Calibration, CalibrationError, Detector, OptionError
from guard.detectors import registry
from guard.detectors.testing import CHECKS, Trial, check_independent_of_batch, model_state
from guard.parts.dropout import plan_dropout, sampled_logits
from tests.helpers import private_guard, quick

SHORTER = {"magnet": "magnet:steps=200", "sfad": "sfad:steps=100", "nic": "nic:components=32"}


@pytest.fixture(scope="module", params=registry.BUILT_IN)
def trial(request, model, data):
    return Trial(SHORTER.get(request.param, request.param), calibrate, model, data.clean.x[:500], data.clean.y[:500])


@pytest.mark.parametrize("check", CHECKS)
def test_contract(trial, check):
    check(trial)


def test_attacks_score_higher(trial, data, attacked):
    clean, hostile = trial.scores(data.fresh.x), trial.scores(attacked.x)
    assert roc_auc_score([0] * len(clean) + [1] * len(hostile), [*clean, *hostile]) > 0.6


def test_the_suite_catches_a_detector_that_reads_its_batch(model, data):
    class Relative(Detector):
        name = "relative"

        def evidence(self, state, run):
            return run.logits - ops.mean(run.logits, axis=0)

    with pytest.raises(AssertionError, match="companions"):
        check_independent_of_batch(Trial(Relative(), calibrate, model, data.clean.x[:300]))


def test_detectors_combine_under_one_budget(model, data, attacked):
    names = ["fs", "mahalanobis", "dnr", "lid"]
    guarded = private_guard(model, quick(model, data.clean.x, detectors="fs,mahalanobis,dnr,lid:k=10,bank=50"))
    verdict = guarded.check(attacked.x)
    assert list(verdict.scores) == names and verdict.rejected.mean() > 0.6
    assert set(verdict.reasons[verdict.rejected]) <= set(names)
    assert guarded.check(data.fresh.x).rejected.mean() < 0.11


def test_a_file_names_its_detector_and_needs_it_registered(model, data, tmp_path, monkeypatch):
    class Brightness(Detector):
        name = "brightness"

        def __init__(self, power=1):
            self.power = power

        def evidence(self, state, run):
            return ops.mean(run.unit**self.power, axis=(1, 2))

    quick(model, data.clean.x, detectors=[Brightness(power=2)]).save(tmp_path / "guard.joblib")
    scores = private_guard(model, tmp_path / "guard.joblib").check(data.fresh.x).scores["brightness"]
    np.testing.assert_allclose(scores, (data.fresh.x**2).mean(axis=(1, 2, 3)), rtol=1e-5)
    monkeypatch.delitem(registry._classes, "brightness")
    with pytest.raises(CalibrationError, match="'brightness', which is not registered"):
        private_guard(model, Calibration.load(tmp_path / "guard.joblib"))


def table_model(*middle):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((6,)), layers.Dense(16, activation="relu"), *middle, layers.Dense(2)])


TABLE = np.random.default_rng(0).standard_normal((400, 6)).astype(np.float32)


def test_an_unsuitable_detector_is_refused_with_alternatives():
    with pytest.raises(OptionError, match=r"'nss' cannot work here: it examines images.*These can: fusion, kd_bu, lid"):
        quick(table_model(), TABLE, detectors="nss")


def test_kd_bu_without_dropout_says_so():
    assert "density is used alone" in quick(table_model(), TABLE, detectors="kd_bu").report["notes"][-1]


def test_kd_bu_samples_only_dropout():
    model = table_model(layers.BatchNormalization(), layers.Dropout(0.5))
    before = model_state(model)
    guarded = private_guard(model, quick(model, TABLE, detectors="kd_bu"))
    assert np.array_equal(guarded.check(TABLE).scores["kd_bu"], guarded.check(TABLE).scores["kd_bu"])
    assert model_state(model) == before


@pytest.mark.parametrize("bypassed", [False, True])
def test_dropout_resumes_at_its_first_layer_where_it_can(bypassed):
    x = keras.Input((6,))
    hidden = layers.Dense(64, activation="relu")(x)
    dropped = layers.Dropout(0.3)(hidden)
    model = keras.Model(x, layers.Dense(2)(dropped + hidden if bypassed else dropped))
    subject, _, _ = take_in(model, TABLE, None, Progress(False))
    plan = plan_dropout(subject, [TABLE], 200, np.random.default_rng(0))
    assert plan["resumes"] != bypassed

    def sample(plan, weights, flat):
        return sampled_logits(plan, subject.run(weights, flat, [plan["first"]]))

    found, whole = (subject.compile(partial(sample, it))([TABLE[:9]]) for it in (plan, {**plan, "resumes": False}))
    np.testing.assert_allclose(found, whole, atol=1e-5)
    assert found.std(axis=1).min() > 0.01
    np.testing.assert_allclose(found.mean(axis=1), model.predict(TABLE[:9], verbose=0), atol=0.15)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_mahalanobis_separates_outliers_at_any_scale(scale):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=2000)
    x = ((rng.standard_normal((2000, 6)) + 8 * (y[:, None] - 0.5)) * scale).astype(np.float32)
    model = keras.Sequential([keras.Input((6,)), layers.Identity(), layers.Dense(2)])
    model.set_weights([np.tile([-1.0, 1.0], (6, 1)) / scale, np.zeros(2)])
    calibration = quick(model, x, y)
    probes = (4 + np.outer([0, 10, 20], [1, -1, 0, 0, 0, 0]) / np.sqrt(2)) * scale
    verdict, head = private_guard(model, calibration).check(probes), calibration.detectors[0].state["head"]
    assert verdict.rejected.tolist() == [False, True, True]
    np.testing.assert_allclose(
        verdict.scores["mahalanobis"] / head["gain"] + head["centre"], [0, 10, 20], atol=0.4, rtol=0.07
    )
