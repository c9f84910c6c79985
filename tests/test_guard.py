import logging
import pickle
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from guard import DataError, Guard, GuardError, Rejected
from guard.backend import chunk_rows
from guard.detectors.testing import model_state
from tests.helpers import copy_of, private_guard, quick


def test_rejects_attacks_and_few_clean_inputs(guard, data, attacked):
    assert len(attacked.y) > 100
    assert guard.check(attacked.x).rejected.mean() > 0.9
    assert 0.01 < guard.check(data.fresh.x).rejected.mean() < 0.11


def test_accepted_outputs_are_the_models_and_rejected_ones_are_withheld(guard, model, accepted, hostile):
    x = np.concatenate([accepted[:5], hostile[:3]])
    verdict, bare = guard.check(x), model.predict(x, verbose=0)
    assert verdict.accepted.tolist() == [True] * 5 + [False] * 3
    np.testing.assert_allclose(verdict.outputs[:5], bare[:5], atol=1e-6)
    assert np.isnan(verdict.outputs[5:]).all()
    assert verdict.labels.tolist() == [*bare[:5].argmax(axis=1), -1, -1, -1]
    assert verdict.reasons.tolist() == [""] * 5 + ["fusion"] * 3
    assert verdict.scores["fusion"][5:].min() > verdict.scores["fusion"][:5].max()


@given(rows=st.lists(st.integers(0, 99), min_size=1, max_size=70))
def test_a_verdict_depends_on_its_input_alone(guard, data, attacked, rows):
    pool = np.concatenate([data.fresh.x[:70], attacked.x[:30]])
    whole, part = guard.check(pool)[rows], guard.check(pool[rows])
    np.testing.assert_allclose(part.scores["fusion"], whole.scores["fusion"], atol=5e-3, rtol=1e-4)
    assert (part.rejected == whole.rejected).all()


def test_predict_raises_with_the_whole_verdict(guard, model, accepted, hostile):
    np.testing.assert_allclose(guard.predict(accepted), model.predict(accepted, verbose=0), atol=1e-6)
    x = np.concatenate([accepted[:19], hostile[:1]])
    for call in (guard.predict, guard.predict_on_batch, guard, lambda x: guard.predict(x, batch_size=8, verbose=0)):
        with pytest.raises(Rejected, match=r"1 of 20 .* predicts 1 by chance.*check_batches") as caught:
            call(x)
        assert pickle.loads(pickle.dumps(caught.value)).verdict.rejected.tolist() == [False] * 19 + [True]


def test_predict_has_keras_signature(guard, accepted):
    steps = []
    callback = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda step, logs: steps.append(step))
    assert len(guard.predict(accepted, 4, 0, 3, [callback])) == 12
    assert steps == [0, 1, 2]
    assert keras.ops.is_tensor(guard(accepted[:2], training=False))


def test_fill_replaces_the_error(model, calibration, hostile):
    assert (private_guard(model, calibration, fill=-1).predict(hostile) == -1).all()


def test_monitor_mode_flags_but_withholds_nothing(model, calibration, hostile):
    monitor, bare = private_guard(model, calibration, mode="monitor"), model.predict(hostile, verbose=0)
    np.testing.assert_allclose(monitor.predict(hostile), bare, atol=1e-5)
    assert monitor.check(hostile).rejected.all()
    assert (monitor.check(hostile).labels == bare.argmax(axis=1)).all()


def test_fpr_moves_the_budget(guard, model, calibration, data):
    p_values = guard.check(data.fresh.x).p_value
    assert (private_guard(model, calibration, fpr=0.3).check(data.fresh.x).rejected == (p_values <= 0.3)).all()
    with pytest.raises(DataError, match="at least 9,999 threshold inputs"):
        private_guard(model, calibration, fpr=1e-4)


def test_on_reject_gets_the_rejected_rows_and_cannot_break_the_call(model, calibration, accepted, hostile, caplog):
    seen = []

    def hook(inputs, verdict):
        seen.append((inputs, verdict))
        raise OSError("disk full")

    hooked = private_guard(model, calibration, on_reject=hook)
    hooked.check(accepted[:3])
    assert hooked.check(np.concatenate([accepted[:3], hostile[:2]])).rejected.sum() == 2
    ((inputs, verdict),) = seen
    assert np.array_equal(inputs, hostile[:2]) and verdict.rejected.all()
    assert "disk full" in caplog.text


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 255, -3, 1e300])
def test_an_invalid_input_leaves_its_companions_alone(guard, accepted, value):
    x = accepted[:4].astype(np.float64)
    x[2, 3, 3] = value
    verdict = guard.check(x)
    assert verdict.reasons.tolist() == ["", "", "invalid", ""]
    assert verdict.labels[2] == -1 and np.isnan(verdict.outputs[2]).all()
    np.testing.assert_allclose(verdict.outputs[[0, 1, 3]], guard.predict(accepted[[0, 1, 3]]), atol=1e-6)


def test_serving_0_255_to_a_0_1_model_names_the_mismatch(guard, accepted):
    with pytest.raises(Rejected, match=r"to 2\d\d.*0-1 scale"):
        guard.predict(np.rint(accepted[:1] * 255).astype(np.uint8))


def test_serving_0_1_to_a_0_255_model_is_logged_once_and_counted(model, data, registry, caplog):
    scaled = keras.Sequential([keras.Input((16, 16, 1)), keras.layers.Rescaling(1 / 255), model])
    with pytest.raises(DataError, match="takes the 0-255 scale"):
        quick(scaled, data.clean.x)
    guarded = Guard(scaled, quick(scaled, data.clean.x * 255), name="m", registry=registry)
    with caplog.at_level(logging.WARNING, "guard"):
        guarded.check(data.fresh.x[:9] * 255)
        assert not caplog.records
        guarded.check(data.fresh.x[:4])
        guarded.check(data.fresh.x[:4])
    assert ["0-1 scale arrived" in record.message for record in caplog.records] == [True]
    assert registry.get_sample_value("guard_underscaled_inputs_total", {"model": "m"}) == 8


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.zeros((16, 16, 1)), r"x\[None\]"),
        (np.zeros((2, 16, 16, 3)), r"\(n, 16, 16, 1\). Received: \(2, 16, 16, 3\)"),
        (np.zeros((2, 256)), "Received"),
        ([[1, 2], [3]], "rectangular"),
        (np.zeros((1, 16, 16, 1), complex), "numbers"),
        ("cat.png", "numbers"),
        (None, "numbers"),
    ],
)
def test_wrong_inputs_are_errors_not_verdicts(guard, x, cause):
    with pytest.raises(DataError, match=cause):
        guard.check(x)


@pytest.mark.parametrize(
    "options", [{"mode": "log"}, {"fpr": 5}, {"fpr": 0}, {"fpr": "1%"}, {"fill": "x"}, {"on_reject": 1}]
)
def test_wrong_options(model, calibration, options):
    with pytest.raises(GuardError, match=next(iter(options))):
        private_guard(model, calibration, **options)


def test_an_empty_batch_has_an_empty_verdict(guard):
    assert guard.predict(np.zeros((0, 16, 16, 1))).shape == (0, 10)
    assert len(guard.check(iter([]))) == 0


def test_streams_give_the_same_verdicts(guard, data):
    x, y = data.fresh.x[:50], data.fresh.y[:50]

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 4

        def __getitem__(self, at):
            return x[16 * at : 16 * at + 16], y[16 * at : 16 * at + 16]

    pieces = [x[at : at + 16] for at in range(0, 50, 16)]
    for source in (tf.data.Dataset.from_tensor_slices((x, y)).batch(16), Batches(), iter(pieces), pieces, x):
        verdicts = list(guard.check_batches(source, batch_size=16))
        assert [len(verdict) for verdict in verdicts] == [16, 16, 16, 2]
        assert (np.concatenate([verdict.labels for verdict in verdicts]) == guard.check(x).labels).all()


def test_attributes_pass_through_but_unguarded_paths_do_not(guard, model):
    assert guard.input_shape == model.input_shape and guard.layers == model.layers
    assert guard.count_params() == model.count_params() and guard.model is model
    for name in ("fit", "save", "evaluate", "call", "predict_step", "load_weights"):
        with pytest.raises(AttributeError, match=rf"guard\.model\.{name}"):
            getattr(guard, name)
    with pytest.raises(AttributeError):
        guard.trainable = False
    with pytest.raises(TypeError, match="one row for each"):
        bool(guard.check(np.zeros((1, 16, 16, 1))))


def test_later_training_does_not_reach_a_live_guard(model, calibration, accepted):
    twin = copy_of(model)
    guarded = private_guard(twin, calibration)
    twin.set_weights([weight * 0 for weight in twin.get_weights()])
    np.testing.assert_allclose(guarded.predict(accepted), model.predict(accepted, verbose=0), atol=1e-6)


@pytest.mark.parametrize("xla", [False, True])
def test_a_large_model_shares_one_snapshot_that_training_leaves_alone(xla, monkeypatch):
    monkeypatch.setattr("guard.backend._MOST_EMBEDDED_BYTES", 0)
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(50, 8), keras.layers.Flatten(), keras.layers.Dense(16), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((6,), dtype="int32"), *layers])
    x = np.random.default_rng(0).integers(50, size=(300, 6))
    guarded, before = private_guard(model, quick(model, x), mode="monitor").warmup(), np.array(model(x))
    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=xla)
    model.fit(x, np.ones((300, 3)), batch_size=300, verbose=0)  # The embedding's update is sparse, and in place.
    assert np.abs(model(x) - before).max() > 0.1
    np.testing.assert_allclose(guarded.predict(x), before, atol=1e-6)


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=3))
def test_larger_inputs_go_through_in_fewer_rows(shape):
    rows = chunk_rows([np.empty((0, *shape))])
    assert 1 <= rows <= 1024 and (rows == 1 or rows * np.prod(shape) <= 2**23)


def test_single_calls_trace_nothing_and_never_call_predict(model, calibration, data, monkeypatch):
    twin = copy_of(model)
    guarded = private_guard(twin, calibration).warmup()
    for method in ("call", "predict"):
        monkeypatch.setattr(keras.Sequential, method, lambda *a, **k: pytest.fail("ran in Python"))
    assert sum(len(guarded.check(data.fresh.x[at % 300, None])) for at in range(1000)) == 1000
    assert len(guarded.check(data.fresh.x[:37])) == 37


def test_xla_compiles_only_bucket_sizes(guard, model, calibration, data):
    compiled = private_guard(model, calibration, jit_compile=True)
    for size in (5, 6, 13):
        np.testing.assert_allclose(
            compiled.check(data.fresh.x[:size]).p_value, guard.check(data.fresh.x[:size]).p_value, atol=0.004
        )


def test_threads_get_right_verdicts_and_exact_counts(guard, model, calibration, data, attacked, registry):
    pool = np.concatenate([data.fresh.x, attacked.x])
    expected, before = guard.check(pool).labels, model_state(model)
    shared = Guard(model, calibration, name="m", registry=registry)  # Not warmed up: threads race to compile.
    picks = [np.random.default_rng(seed).integers(len(pool), size=1 + seed % 9) for seed in range(400)]

    def work(rows):
        bare = model(pool[rows]).numpy().argmax(axis=1) if len(rows) == 9 else expected[rows]
        kept = expected[rows] >= 0
        return (shared.check(pool[rows]).labels == expected[rows]).all() and (bare == expected[rows])[kept].all()

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, picks))
    rejected = registry.get_sample_value("guard_inputs_total", {"model": "m", "outcome": "rejected"})
    assert rejected == (expected[np.concatenate(picks)] < 0).sum()
    assert model_state(model) == before
