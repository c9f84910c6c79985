"""A calibration made on one backend gives the same verdicts on another."""

import importlib.util

import numpy as np
import pytest

from tests.helpers import private_guard, python, quick

ALL = "fusion,kd_bu,lid,nss,fs,magnet:steps=30,dnr,sfad:steps=20,nic:components=16,mahalanobis"
SCRIPT = """
import sys
sys.modules["tensorflow"] = None  # Keras would import it wherever it is installed.
import keras, numpy as np
from guard import Guard
model_file, made_elsewhere, clean, folder = sys.argv[1:]
model, x = keras.saving.load_model(model_file, compile=False), np.load(f"{folder}/x.npy")
guard = Guard(model, made_elsewhere)
verdict = guard.check(x)
assert not {"calibrate", "art", "typer"} & set(sys.modules)

from calibrate import attack, calibrate
own = calibrate(model, np.load(clean)["x"][:200], fpr=0.05, report=False, verbose=False)
own.save(f"{folder}/own.joblib")
hostile = attack(model, x[:32], attack="pgd:eps=0.2", verbose=False).x
there = Guard(model, own)
assert np.array_equal(there.check(x[:5]).labels, there.check(x).labels[:5])  # JAX pads these to six.
found = {"labels": verdict.labels, "own": there.check(x).labels, "caught": there.check(hostile).rejected}
np.savez(f"{folder}/found.npz", **found, **verdict.scores)
"""


@pytest.fixture(scope="module")
def everything(model, data, tmp_path_factory):
    path = tmp_path_factory.mktemp("all") / "guard.joblib"
    quick(model, data.clean.x[:400], detectors=ALL).save(path)
    return path


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_verdicts_carry_over_in_both_directions(backend, model, everything, files, data, attacked, tmp_path):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")
    x = np.concatenate([data.fresh.x[:44], attacked.x[:20]])
    np.save(tmp_path / "x.npy", x)
    quick_compilation = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
    python("-c", SCRIPT, files.model, everything, files.clean, tmp_path, KERAS_BACKEND=backend, **quick_compilation)
    found, here = np.load(tmp_path / "found.npz"), private_guard(model, everything).check(x)
    for name, scores in here.scores.items():
        np.testing.assert_allclose(found[name], scores, rtol=2e-3, atol=5e-3 * scores.std(), err_msg=name)
    assert np.array_equal(found["labels"], here.labels)
    assert np.array_equal(found["own"], private_guard(model, tmp_path / "own.joblib").check(x).labels)
    assert found["caught"].mean() > 0.8
