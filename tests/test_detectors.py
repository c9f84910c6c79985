"""The contract suite on every built-in detector, and what each must detect."""

import re
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

from calibrate import attack, calibrate, calibrate_each
from calibrate.intake import take_in
from calibrate.progress import Progress
from guard import Calibration, CalibrationError, Detector, ModelError, OptionError
from guard.backend import to_numpy, to_tensors
from guard.detectors import pixel_model, registry
from guard.detectors.second_model import SecondModel
from guard.detectors.testing import CHECKS, Trial, check_independent_of_batch, model_state
from guard.detectors.unmask import UnMask
from guard.parts.dropout import plan_dropout, sampled_logits
from tests.helpers import private_guard, quick

STEPS = {"magnet": 200, "sfad": 100, "raw_input": 150, "subnetwork": 100, "pixel_model": 100, "layer_regression": 100}
STEPS |= {"second_model": 40, "extra_class": 150, "rce": 40}
SPECS = [f"{name}:steps={STEPS[name]}" if name in STEPS else name for name in registry.BUILT_IN]


@pytest.fixture(scope="module")
def twice(model, data):
    """Two calibrations of every detector, on the rows that a trial uses. They share their attacks, to save time."""
    x, y = data.clean.x[32:500], data.clean.y[32:500]
    return [calibrate_each(model, x, y, detectors=specs, fpr=0.05, verbose=False) for specs in (SPECS, SPECS[::-1])]


@pytest.fixture(scope="module", params=registry.BUILT_IN)
def trial(request, model, data, twice):
    ready = [each[request.param] for each in twice]
    return Trial(request.param, lambda *_, **__: ready.pop(), model, data.clean.x[:500], data.clean.y[:500])


@pytest.fixture(scope="module")
def barely_wrong(model, data):
    return attack(model, data.fresh.x[:96], data.fresh.y[:96], "cw_linf:confidence=0.2", verbose=False)


@pytest.mark.parametrize("check", CHECKS)
def test_contract(trial, check):
    check(trial)


def test_attacks_score_higher(trial, data, attacked, barely_wrong):
    """Some methods look for doubt, which only minimal attacks leave. The others look for the traces of strong ones."""
    clean, hostile = trial.scores(data.fresh.x), [trial.scores(each.x) for each in (attacked, barely_wrong)]
    assert max(roc_auc_score([0] * len(clean) + [1] * len(each), [*clean, *each]) for each in hostile) > 0.7


@pytest.mark.parametrize("name", ["lid", "pca"])
def test_a_detector_calibrates_the_same_alone_and_in_company(name, model, data, twice):
    alone = quick(model, data.clean.x[32:500], data.clean.y[32:500], detectors=name)
    first, second = (private_guard(model, each).check(data.fresh.x) for each in (alone, twice[0][name]))
    np.testing.assert_allclose(first.p_value, second.p_value, atol=0.012)


def test_evidence_is_what_the_score_is_made_from(model, data, twice):
    guarded = private_guard(model, twice[0]["fs"])
    evidence = guarded.evidence(data.fresh.x)["fs"]
    assert evidence.shape[1] > 1
    np.testing.assert_allclose(evidence.max(axis=1), guarded.check(data.fresh.x).scores["fs"], atol=1e-5)


def test_softmax_scores_are_the_log_odds_of_doubt(model, data, twice):
    confidence = model.predict(data.fresh.x, verbose=0).max(axis=1)
    scores = private_guard(model, twice[0]["softmax"]).check(data.fresh.x).scores["softmax"]
    np.testing.assert_allclose(1 / (1 + np.exp(scores)), confidence, atol=1e-5)


def test_the_pixel_model_never_reads_ahead(twice, data):
    """Over all 256 values of a pixel, its likelihoods can only add up to 1 if it does not see the pixel."""
    images = np.repeat(data.fresh.x[:1], 256, axis=0)
    images[:, 7, 7, 0] = np.arange(256) / 255
    nats = to_numpy(pixel_model._nats(*to_tensors([twice[0]["pixel_model"].detectors[0].state, images])))
    assert 0.3 < np.exp(-nats[:, 7, 7]).sum() <= 1.001
    np.testing.assert_allclose(nats[:, :7], nats[:1, :7].repeat(256, axis=0), atol=1e-3)


def test_unmask_rejects_an_answer_whose_parts_are_missing(model, data, attacked):
    nearest = KNeighborsClassifier(5).fit(data.train.x.reshape(600, -1), data.train.y)
    segments = ["abcdef", "bc", "abdeg", "abcdg", "bcfg", "acdfg", "acdefg", "abc", "abcdefg", "abcdfg"]
    lit = np.array([[part in shown for part in "abcdefg"] for shown in segments])

    def extract(images):
        return np.clip(nearest.predict_proba(images.reshape(len(images), -1)) @ lit, 0, 1)

    detector = UnMask.using(extract, list("abcdefg"), dict(enumerate(segments)))
    trial = Trial(detector, calibrate, model, data.clean.x[:400])
    for check in CHECKS:
        check(trial)
    assert trial.guard.check(attacked.x).rejected.mean() > 3 * trial.guard.check(data.fresh.x).rejected.mean()
    with pytest.raises(OptionError, match="'z'"):
        UnMask.using(extract, list("abcdefg"), {0: "az"})
    with pytest.raises(OptionError, match=r"lacks \[1, 2"):
        quick(model, data.clean.x[:300], detectors=UnMask.using(extract, list("abcdefg"), {0: "ab"}))


def test_a_second_model_of_the_users_own(model, data, attacked):
    other = LogisticRegression(max_iter=300).fit(data.train.x.reshape(600, -1), data.train.y)
    detector = SecondModel.using(lambda images: other.predict_proba(images.reshape(len(images), -1)))
    guarded = private_guard(model, quick(model, data.clean.x[:300], detectors=detector))
    assert guarded.check(attacked.x).rejected.mean() > 3 * guarded.check(data.fresh.x).rejected.mean()
    with pytest.raises(ModelError, match="must return probabilities"):
        quick(model, data.clean.x[:300], detectors=SecondModel.using(lambda images: images))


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
    monkeypatch.delitem(registry._own, "brightness")
    with pytest.raises(CalibrationError, match="'brightness', which is not registered"):
        private_guard(model, Calibration.load(tmp_path / "guard.joblib"))


def test_a_users_detector_keeps_its_name_when_a_built_in_takes_it(model, data, twice, monkeypatch):
    class Own(Detector):
        name = "softmax"

        def evidence(self, state, run):
            return ops.mean(run.unit, axis=(1, 2))

    monkeypatch.setitem(registry._own, "softmax", Own)
    own = quick(model, data.clean.x[:300], detectors="softmax")
    del own.detectors[0].state["built_in"]  # As the first release saved it.
    scores = [private_guard(model, each).check(data.fresh.x).scores["softmax"] for each in (own, twice[0]["softmax"])]
    np.testing.assert_allclose(scores[0], data.fresh.x.mean(axis=(1, 2, 3)), rtol=1e-5)
    assert np.median(scores[1]) < 0
    monkeypatch.delitem(registry._own, "softmax")
    with pytest.raises(CalibrationError, match="'softmax', which is not registered"):
        private_guard(model, own)


def table_model(*middle):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((6,)), layers.Dense(16, activation="relu"), *middle, layers.Dense(2)])


TABLE = np.random.default_rng(0).standard_normal((400, 6)).astype(np.float32)


def test_an_unsuitable_detector_is_refused_with_alternatives():
    with pytest.raises(OptionError, match=r"'nss' cannot work here: it examines images.*These can: fusion, kd_bu, lid"):
        quick(table_model(), TABLE, detectors="nss")


def test_every_detector_that_takes_a_table_scores_one():
    model = table_model(layers.BatchNormalization(), layers.Dense(8, activation="relu"))
    specs = [re.sub(r"=\d+", "=5", spec) for spec in SPECS[10:] if not registry.choose(spec)[0].needs_images]
    scores = private_guard(model, quick(model, TABLE[:250], detectors=specs)).check(TABLE[250:]).scores
    assert [name for name, found in scores.items() if not found.std() > 0] == []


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
