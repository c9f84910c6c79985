import tracemalloc

import keras
import numpy as np
import pytest
from keras import ops

from calibrate import Splits, attack, calibrate, evaluate
from calibrate.intake import take_in
from calibrate.progress import Progress
from calibrate.splits import divide
from calibrate.supplied import divide_supplied
from guard import DataError, Detector, GuardError, OptionError
from guard.parts.heads import Regression
from tests.helpers import copy_of, private_guard, quick


def test_the_report_says_what_to_expect(calibration):
    report = calibration.report
    assert report["false_alarms"]["low"] < 0.05 < report["false_alarms"]["high"]
    assert [row["name"].split(":")[0] for row in report["detection"]] == ["fgsm", "pgd", "deepfool"]
    assert all(row["count"] > 10 and row["rate"] > 0.7 for row in report["detection"])
    assert [cost["batch"] for cost in report["latency"]] == [1, 64]
    assert sum(report["rows"].values()) == 800 and report["seconds"]["training attacks"] > 0


def test_no_labels_are_needed(model, data, attacked):
    unlabelled = quick(model, data.clean.x[:500], detectors=None)
    assert private_guard(model, unlabelled).check(attacked.x).rejected.mean() > 0.9


def test_a_linear_and_a_softmax_head_decide_alike(model, data, attacked):
    x, twins = np.concatenate([data.fresh.x, attacked.x]), (model, copy_of(model, activation="linear"))
    calibrations = [quick(twin, data.clean.x, detectors="fs,mahalanobis") for twin in twins]
    assert [found.anatomy.output_kind for found in calibrations] == ["softmax", "logits"]
    first, second = (private_guard(*pair).check(x) for pair in zip(twins, calibrations, strict=True))
    assert (first.labels == second.labels).all()


def test_seeds_repeat_and_differ_and_each_holds_the_budget(model, data):
    runs = [quick(model, data.clean.x, seed=seed, fpr=0.1) for seed in (0, 0, 1, 2, 3, 4)]
    assert np.array_equal(runs[0].decision.clean, runs[1].decision.clean)
    assert not np.array_equal(runs[0].decision.clean, runs[2].decision.clean)
    assert 0.05 < np.mean([private_guard(model, run).check(data.fresh.x).rejected.mean() for run in runs[1:]]) < 0.15


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": ["dens_1"]}, r"Did you mean 'dense_1'\? Valid names: conv1, pool1"),
        ({"detectors": "fusoin"}, "Did you mean 'fusion'"),
        ({"detectors": "lid:kk=3"}, "Did you mean 'k'"),
        ({"detectors": "lid:k=many"}, "whole number"),
        ({"detectors": "lid:k=0"}, "lid:k must be from 2"),
        ({"detectors": "fs,fs"}, "only once"),
        ({"detectors": []}, "at least one"),
        ({"fpr": 5}, "share between 0 and 1"),
        ({"fpr": 0.001}, "needs at least 2,629 different inputs, and there are 800"),
        ({"pixels": "0-256"}, "Did you mean '0-255'"),
        ({"pixels": "0-255"}, "not the 0-255 scale"),
        ({"seed": -1}, "seed"),
        ({"splits": Splits(range(400), range(390, 800))}, "10 inputs are in two splits"),
        ({"splits": Splits(range(400), range(400, 900))}, "row numbers from 0 to 799"),
    ],
)
def test_wrong_options_name_their_cause(model, data, options, cause):
    with pytest.raises(GuardError, match=cause):
        quick(model, data.clean.x, **options)


def test_wrong_data_names_its_cause(model, data):
    x, y = data.clean.x, data.clean.y
    holed = x.copy()
    holed[700, 0, 0] = np.nan
    for bad, cause in [
        ((x[:50],), "Too little data"),
        ((x[:0],), "no inputs"),
        ((np.tile(x[:100], (8, 1, 1, 1)),), "700 more are duplicates"),
        ((x[:, :8],), r"\(n, 16, 16, 1\)"),
        ((holed,), "Input 700 is invalid: it holds NaN"),
        ((x, y[:10]), "800 inputs but 10 labels"),
        ((x, y + 1), "from 1 to 10"),
        ((x, y / 3), "fractions"),
        ((x, (y + 1) % 10), "numbered differently"),
        ((x * 255,), "only make sense on the 0-1 scale"),
    ]:
        with pytest.raises(DataError, match=cause):
            quick(model, *bad)


def test_eight_bit_images_need_a_scale_unless_labels_settle_it(model, data):
    levels = np.rint(data.clean.x * 255).astype(np.uint8)
    with pytest.raises(OptionError, match="--pixels"):
        quick(model, levels)
    as_floats, as_levels = quick(model, data.clean.x), quick(model, levels, pixels="0-1")
    assert np.array_equal(as_floats.decision.clean, as_levels.decision.clean)
    sensitive = keras.Sequential([keras.Input((16, 16, 1)), keras.layers.Normalization(None, 0.0, 255.0**2), model])
    assert quick(sensitive, levels, data.clean.y).inputs.field.pixels == "0-255"
    with pytest.raises(DataError, match="only make sense on the 0-255 scale"):
        quick(sensitive, data.clean.x)


def test_sorted_and_duplicated_data_holds_the_budget(model, data):
    order = np.repeat(np.argsort(data.clean.y), 2)
    calibration = quick(model, data.clean.x[order], data.clean.y[order], fpr=0.1)
    assert "800 duplicate" in calibration.report["notes"][0]
    assert 0.04 < private_guard(model, calibration).check(data.fresh.x).rejected.mean() < 0.17


def test_an_absent_class_and_training_data_are_noted(model, data):
    kept = data.clean.y != 3
    assert "1 of 10 classes" in quick(model, data.clean.x[kept], data.clean.y[kept]).report["notes"][0]
    learnt = model.predict(data.train.x, verbose=0).argmax(axis=1)
    seen = quick(model, data.train.x, learnt, splits=Splits(range(200), range(200, 600)))
    assert "If it was trained on it" in seen.report["notes"][0]


def test_supplied_attacks_train_only_where_their_originals_do(model, data):
    own = attack(model, data.clean.x, data.clean.y, "fgsm:eps=0.12", verbose=False)
    progress, rng = Progress(False), np.random.default_rng(0)
    subject, clean, _ = take_in(model, data.clean.x, data.clean.y, progress)
    rows = divide(clean.hashes(), 0.05, None, rng)
    supplied = divide_supplied(own.x, subject, clean, rows, rng, progress)
    assert len(supplied.training) > 50 and len(supplied.report) > 50
    assert np.isin(own.source[supplied.training], rows.training).mean() > 0.9
    assert np.isin(own.source[supplied.report], rows.training).mean() < 0.05


def test_supplied_attacks_are_learnt_and_reported(model, data):
    class Watermark(Detector):
        """Its evidence is noise, except on the supplied inputs."""

        name, head = "watermark", Regression()

        def evidence(self, state, run):
            corner = ops.abs(run.unit[:, :2, :2, 0] - 128 / 255)
            return ops.stack([ops.cast(ops.max(corner, axis=(1, 2)) < 1e-3, "float32"), run.unit[:, 8, 8, 0]], axis=1)

    marked = data.train.x.copy()
    marked[:, :2, :2] = 128 / 255
    with_own = calibrate(
        model, data.clean.x[:400], fpr=0.05, detectors=Watermark(), attacked=marked[:500], verbose=False
    )
    without = quick(model, data.clean.x[:400], detectors=Watermark())
    caught = [private_guard(model, found).check(marked[500:]).rejected.mean() for found in (with_own, without)]
    assert caught[0] == 1 and caught[1] < 0.3
    assert with_own.report["detection"][-1]["name"] == "supplied"


def test_evaluate_leaves_out_what_calibration_saw(model, calibration, data, attacked):
    x, y = np.concatenate([data.clean.x[:100], data.fresh.x]), np.concatenate([data.clean.y[:100], data.fresh.y])
    found = evaluate(model, calibration, x, y, attacks="fgsm:eps=0.2", attacked=attacked, limit=64, verbose=False)
    summary = found.summary()
    assert summary["left_out"] == 100 and summary["false_alarms"]["count"] == len(data.fresh.x)
    assert [row["name"] for row in summary["detection"]] == ["fgsm:eps=0.2", "supplied"]
    assert all(row["rate"] > 0.9 and row["auroc"] > 0.95 for row in summary["detection"])
    assert all(row["rate"] < 0.2 for row in summary["harmless"])
    with pytest.raises(DataError, match="saw every one"):
        evaluate(model, calibration, data.clean.x, verbose=False)


def test_50000_memory_mapped_images_are_streamed(tmp_path):
    images = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (50_000, 32, 32, 3))
    for at in range(0, 50_000, 5000):
        images[at : at + 5000] = np.random.default_rng(at).integers(256, size=(5000, 32, 32, 3), dtype=np.uint8)
    layers = keras.layers
    tiny = keras.Sequential(
        [keras.Input((32, 32, 3)), layers.Conv2D(8, 4, 4, activation="relu"), layers.Flatten(), layers.Dense(3)]
    )
    tracemalloc.start()
    calibration = quick(tiny, tmp_path / "x.npy", pixels="0-1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(calibration.decision.clean) > 40_000
    assert peak < images.size * 4 / 3  # A third of the data as floats.


def test_an_attacker_with_the_calibration_does_better(model, calibration, data):
    found = evaluate(
        model, calibration, data.fresh.x, data.fresh.y, adaptive=True, attacks="pgd:eps=32/255", limit=32, verbose=False
    )
    plain, adaptive = found.attacks
    assert len(adaptive.p_values) >= 10 and adaptive.p_values.mean() > 2 * plain.p_values.mean()
