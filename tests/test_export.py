import keras
import numpy as np
import pytest
import tensorflow as tf

from guard import GuardError
from guard.export import export
from tests.helpers import private_guard, python, quick

SAVED_MODEL = """
import sys, numpy as np, tensorflow as tf
folder = sys.argv[1]
found = tf.saved_model.load(folder + "/1").signatures["serving_default"](inputs=np.load(folder + "/x.npy"))
assert "guard" not in sys.modules
np.savez(folder + "/found.npz", **found)
"""


@pytest.fixture(scope="module")
def x(data, attacked):
    return np.concatenate([data.fresh.x[:200], attacked.x[:30], data.fresh.x[:1] * np.nan, data.fresh.x[:1] * 255])


def assert_same(found, verdict):
    assert np.array_equal(found["rejected"], verdict.rejected) and np.array_equal(found["labels"], verdict.labels)
    np.testing.assert_allclose(found["outputs"], verdict.outputs, atol=1e-5)


def onnx_runner(folder):
    session = pytest.importorskip("onnxruntime").InferenceSession(folder / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda x: dict(zip(names, session.run(None, {"inputs": x}), strict=True))


def test_a_saved_model_needs_no_guard_package(model, calibration, guard, x, tmp_path):
    export(model, calibration, tmp_path / "1", scores=True)
    np.save(tmp_path / "x.npy", x)
    python("-c", SAVED_MODEL, tmp_path)
    found = np.load(tmp_path / "found.npz")
    assert_same(found, guard.check(x))
    np.testing.assert_allclose(found["p_value"], guard.check(x).p_value, atol=0.004)
    with pytest.raises(GuardError, match="already exists"):
        export(model, calibration, tmp_path / "1")


def test_onnx_gives_the_same_verdicts_and_no_scores(model, calibration, guard, x, accepted, tmp_path):
    pytest.importorskip("tf2onnx")
    export(model, calibration, tmp_path, format="onnx")
    run = onnx_runner(tmp_path)
    for batch in (x, accepted[:1]):
        assert_same(run(batch), guard.check(batch))
    assert set(run(x)) == {"outputs", "labels", "rejected"}


def test_the_other_detectors_export_too(model, data, x, tmp_path):
    others = "kd_bu,lid,nss,fs:nlm=false,magnet:steps=20,dnr,sfad:steps=20,nic:components=16,mahalanobis"
    calibration = quick(model, data.clean.x[:300], detectors=others)
    export(model, calibration, tmp_path, fpr=0.1)
    assert_same(tf.saved_model.load(tmp_path).serve(x), private_guard(model, calibration, fpr=0.1).check(x))


def test_what_cannot_be_exported_is_named(tmp_path):
    class LogGamma(keras.Layer):
        def call(self, x):
            return tf.math.lgamma(x + 1)

    x = np.random.default_rng(0).random((220, 8, 8, 3), np.float32)
    model = keras.Sequential([keras.Input((8, 8, 3)), LogGamma(), keras.layers.Flatten(), keras.layers.Dense(3)])
    with pytest.raises(GuardError, match="'fs' cannot be exported"):
        export(model, quick(model, x, detectors="fs"), tmp_path / "a")
    pytest.importorskip("tf2onnx")
    with pytest.raises(GuardError, match="no form of these operators: Lgamma"):
        export(model, quick(model, x), tmp_path / "b", format="onnx")
    assert not list(tmp_path.iterdir())
