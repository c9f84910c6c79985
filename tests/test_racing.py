import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from guard import racing
from tests.helpers import private_guard, quick

SAMPLE = [np.ones((1, 2), np.float32)]


@pytest.fixture(autouse=True)
def race(monkeypatch):
    monkeypatch.setattr(racing, "_SMALL_SECONDS", 0.005)


class Form:
    """Doubles its input, and claims a time for each call."""

    def __init__(self, fixed, per_row, error=0.0):
        self.fixed, self.per_row, self.error, self.sizes = fixed, per_row, error, []

    def __call__(self, arrays):
        self.sizes.append(len(arrays[0]))
        return {"twice": 2 * arrays[0] + self.error}


def raced(plain, xla):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(racing, "_seconds", lambda form, batch, *_: form.fixed + form.per_row * len(batch[0]))
        call = racing.Raced(plain, xla)
        call.race(SAMPLE, 1024)
    plain.sizes.clear(), xla.sizes.clear()
    return call


@given(st.lists(st.floats(1e-6, 2e-3), min_size=4, max_size=4), st.integers(0, 80))
def test_xla_gets_a_batch_only_where_it_is_quicker_padding_included(times, count):
    plain, xla, x = Form(*times[:2]), Form(*times[2:]), np.arange(2 * count, dtype=np.float32).reshape(-1, 2)
    assert np.array_equal(raced(plain, xla)([x])["twice"], 2 * x)
    for size in xla.sizes:
        assert size in (1, 8, 64) and xla.fixed + xla.per_row * size <= plain.fixed + plain.per_row * count + 1e-12


def test_xla_is_left_out_for_other_results_other_shapes_and_large_models():
    for plain, error, width, used in [(1e-3, 0, 2, [1]), (1e-3, 0.1, 2, []), (1e-3, 0, 3, []), (0.05, 0, 2, [])]:
        xla = Form(1e-5, 0, error)
        raced(Form(plain, 0), xla)([np.ones((1, width), np.float32)])
        assert xla.sizes == used


@pytest.fixture
def xla_wins(monkeypatch):
    monkeypatch.setattr(racing, "_seconds", lambda form, batch, *_: 0 if form._pads else 1e-3)


def test_verdicts_are_the_same_once_xla_has_won(xla_wins, guard, model, calibration, data, attacked):
    warmed, x = private_guard(model, calibration).warmup(8), np.concatenate([data.fresh.x[:40], attacked.x[:8]])
    assert all(1 in form._padded_size for form in (warmed._scorer.first, *warmed._scorer._second.values()))
    for size in (1, 5):
        found = np.concatenate([verdict.scores["fusion"] for verdict in warmed.check_batches(x, size)])
        np.testing.assert_allclose(found, guard.check(x).scores["fusion"], rtol=1e-3, atol=5e-3)
    assert warmed.check(x[:1] * np.nan).reasons[0] == "invalid"
    assert not private_guard(model, calibration, jit_compile=False).warmup()._scorer.first._padded_size


def test_a_model_that_xla_cannot_compile_still_warms_up(xla_wins):
    class ThroughNumPy(keras.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype, stateful=False), x.shape)

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), ThroughNumPy(), keras.layers.Dense(3)])
    x = np.random.default_rng(0).random((300, 4), np.float32)
    warmed = private_guard(model, quick(model, x), mode="monitor").warmup()
    np.testing.assert_allclose(warmed.predict(x[:1]), model(x[:1]), atol=1e-6)


def test_a_model_that_xla_would_compile_again_for_each_input_stays_plain(monkeypatch):
    class Repeated(keras.Layer):
        def call(self, x):
            return (
                x + 1e-6 * tf.reduce_sum(tf.tile(x, [1, tf.cast(50 * tf.reduce_max(x * x), "int32") + 1]), 1)[:, None]
            )

    model = keras.Sequential([keras.Input((4,)), Repeated(), keras.layers.Dense(8), keras.layers.Dense(3)])
    calibration, timed = quick(model, np.random.default_rng(0).random((300, 4), np.float32)), racing._seconds

    def once_compiled_xla_wins(form, batch, calls=7):
        return timed(form, batch, calls) if calls == 1 else 1e-3 * (not form._pads)

    monkeypatch.setattr(racing, "_seconds", once_compiled_xla_wins)
    assert not private_guard(model, calibration).warmup(1).warmup(1)._scorer.first._padded_size
