"""After the alert: refreshing the threshold, the review folder and probing clients."""

import numpy as np
import pytest

from calibrate import refresh
from guard import DataError
from guard.serving.probing import ProbeWatch
from guard.serving.review import ReviewFolder
from tests.helpers import private_guard, quick


def test_refresh_restores_the_budget_after_drift(model, data):
    old = quick(model, data.clean.x[:400], fpr=0.1)
    drifted = np.concatenate([data.clean.x[400:], data.fresh.x]) * np.float32(1.06)
    new = refresh(model, old, drifted[:400], verbose=False)
    before, after = (private_guard(model, found).check(drifted[400:]) for found in (old, new))
    assert before.rejected.mean() > 0.15 > after.rejected.mean() > 0.05
    assert np.array_equal(before.scores["mahalanobis"], after.scores["mahalanobis"])


@pytest.mark.parametrize("attacks", [25, 120])
def test_refresh_refuses_attacked_data(model, calibration, data, attacked, attacks):
    with pytest.raises(DataError, match="looks attacked"):
        refresh(
            model, calibration, np.concatenate([data.fresh.x[: 330 - attacks], attacked.x[:attacks]]), verbose=False
        )


def test_refresh_accepts_clean_data_but_not_what_calibration_saw(model, calibration, data):
    assert refresh(model, calibration, data.fresh.x, verbose=False).summary()["rows"]["threshold"] == len(data.fresh.x)
    with pytest.raises(DataError, match="has not seen"):
        refresh(model, calibration, data.clean.x, verbose=False)


def test_the_review_folder_keeps_the_newest_within_its_cap(model, calibration, hostile, tmp_path):
    (tmp_path / "mine.npz").write_text("not the guard's")
    for start in (0, 10):  # A restart must count what is already there.
        guarded = private_guard(model, calibration, on_reject=ReviewFolder(tmp_path, max_bytes=8000))
        for row in range(start, start + 10):
            guarded.check(hostile[row, None])
    kept = sorted(tmp_path.glob("rejected-*"))
    assert 5000 < sum(path.stat().st_size for path in kept) <= 8000
    assert np.array_equal(np.load(kept[-1])["x"], hostile[19, None]) and (tmp_path / "mine.npz").exists()


def test_probing_flags_near_repeats_but_not_retries_or_other_images():
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(200, 4, 4, 3), dtype=np.uint8).repeat(8, axis=1).repeat(8, axis=2) // 2
    images += rng.integers(100, size=images.shape, dtype=np.uint8)
    watch = ProbeWatch(history=300, seed=0)
    assert not watch.check(images).any() and not watch.check(images[:20]).any()
    probes = np.repeat(images[:1], 30, axis=0)
    probes[np.arange(30), np.arange(30), 5] += 20
    assert watch.check(probes).all() and watch.check(probes[:1]).all()
    watch.check(rng.integers(256, size=(300, 32, 32, 3), dtype=np.uint8))
    assert not watch.check(probes[:1]).any()  # Forgotten: memory is bounded.
