import os
import pickle
import tracemalloc

import joblib
import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guard import Calibration, CalibrationError, GuardError, storage
from guard.schema import to_plain
from tests.helpers import ROOT, copy_of, private_guard, quick


@pytest.fixture(scope="module")
def raw(tmp_path_factory, model, data):
    """A small file, so that most of its bytes are structure."""
    path = tmp_path_factory.mktemp("small") / "guard.joblib"
    quick(model, data.clean.x[:200], layers=["pool1"]).save(path)
    return path.read_bytes()


def load(tmp_path, content):
    (tmp_path / "guard.joblib").write_bytes(content)
    return Calibration.load(tmp_path / "guard.joblib")


def test_it_is_a_private_joblib_file_of_plain_values(files):
    content = joblib.load(files.guard)
    assert content["version"] == 1 and content["detectors"][0]["name"] == "fusion"
    assert b"guard.detectors" not in files.guard.read_bytes()
    assert files.guard.stat().st_mode & 0o077 == 0


def test_a_compressed_looking_name_changes_nothing(calibration, tmp_path):
    calibration.save(tmp_path / "guard.gz")
    assert Calibration.load(tmp_path / "guard.gz").summary() == calibration.summary()


def test_empty_missing_and_foreign_files(tmp_path):
    for content, cause in (
        (b"", "is empty"),
        (b"hello", "not a calibration"),
        (pickle.dumps({"a": 1}, 4), "not a keras"),
    ):
        with pytest.raises(CalibrationError, match=cause):
            load(tmp_path, content)
    with pytest.raises(CalibrationError, match="No such file"):
        Calibration.load(tmp_path / "absent")


@given(share=st.floats(0.001, 0.9999))
def test_a_file_cut_short(raw, tmp_path, share):
    with pytest.raises(CalibrationError, match="cut short"):
        load(tmp_path, raw[: int(share * len(raw))])


def test_a_flipped_bit_anywhere(raw, tmp_path):
    rng = np.random.default_rng(0)
    bits = [*range(8 * 140), *rng.integers(8 * len(raw), size=600), *range(8 * len(raw) - 80, 8 * len(raw))]
    for bit in bits:
        damaged = bytearray(raw)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(CalibrationError, match="damaged"):
            load(tmp_path, bytes(damaged))


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_a_pickle_that_would_run_code(tmp_path, protocol):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(CalibrationError, match="would run code"):
        load(tmp_path, pickle.dumps({"format": storage.FORMAT, "state": Payload()}, protocol))
    assert not (tmp_path / "ran").exists()


def test_another_version_or_a_missing_field_is_named(calibration, tmp_path, monkeypatch):
    path, content = tmp_path / "guard.joblib", to_plain(calibration)
    storage.write(path, {name: value for name, value in content.items() if name != "decision"})
    with pytest.raises(CalibrationError, match="lacks the field 'decision'"):
        Calibration.load(path)
    storage.write(path, {**content, "anatomy": {**content["anatomy"], "classes": "ten"}})
    with pytest.raises(CalibrationError, match=r"str in the field 'anatomy\.classes'"):
        Calibration.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", 99)
        calibration.save(path)
    with pytest.raises(CalibrationError, match="version 99"):
        Calibration.load(path)


def test_self_reference_and_repetition_cannot_exhaust_memory(calibration, tmp_path, monkeypatch):
    loop, bomb = [], [0]
    loop.append(loop)
    for _ in range(20):
        bomb = [bomb] * 10
    content = storage._encode(to_plain(calibration))
    monkeypatch.setattr(storage, "_encode", lambda value: value)
    for report in (loop, bomb):
        storage.write(tmp_path / "guard.joblib", {**content, "report": report})
        with pytest.raises(CalibrationError, match="too many values"):
            Calibration.load(tmp_path / "guard.joblib")


@settings(max_examples=300)
@given(at=st.integers(0, 4000), gone=st.integers(0, 9), junk=st.binary(max_size=12))
def test_fuzzed_bytes_give_only_guard_errors_in_bounded_memory(raw, tmp_path, at, gone, junk):
    fuzzed = raw[:at] + junk + raw[at + gone :]
    tracemalloc.start()
    try:
        load(tmp_path, fuzzed)
        assert fuzzed == raw
    except GuardError:
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_other_weights_or_another_model_are_refused(model, calibration):
    twin = copy_of(model)
    twin.trainable = False
    private_guard(twin, calibration)
    weights = twin.get_weights()
    weights[2][0, 0, 0, 0] += 1e-6
    twin.set_weights(weights)
    with pytest.raises(CalibrationError, match=r"other weights.*recalibrate"):
        private_guard(twin, calibration)
    with pytest.raises(CalibrationError, match="weights match, but the answers do not"):
        private_guard(copy_of(model, activation="sigmoid"), calibration)
    with pytest.raises(CalibrationError, match="another model"):
        private_guard(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]), calibration)
    with pytest.raises(GuardError, match="Expected a Keras 3 model"):
        private_guard("model.keras", calibration)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_an_interrupted_save_leaves_the_old_file_whole(calibration, tmp_path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    (tmp_path / "guard.joblib").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((KeyboardInterrupt, GuardError)):
        calibration.save(tmp_path / "guard.joblib")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("folder", sorted((ROOT / "tests/fixtures").glob("format-*")), ids=lambda folder: folder.name)
def test_every_released_format_still_gives_its_verdicts(folder):
    model, expected = keras.saving.load_model(folder / "model.keras"), np.load(folder / "verdict.npz")
    verdict = private_guard(model, folder / "guard.joblib").check(expected["x"])
    assert len(verdict.scores) == 10 and np.array_equal(verdict.labels, expected["labels"])
    for name, scores in verdict.scores.items():
        np.testing.assert_allclose(scores, expected[name], rtol=2e-3, atol=5e-3 * scores.std(), err_msg=name)
