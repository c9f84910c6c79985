"""Every kind of model: calibrate with the default detector, save, load, guard, and catch an attack."""

from functools import cache

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops, tree
from sklearn.datasets import load_digits

from calibrate import attack
from calibrate.demo import digits
from guard import GuardError, ModelError, OptionError
from guard.detectors.testing import model_state
from tests.helpers import private_guard, quick

X, Y = digits()
TRAIN, CLEAN, FRESH = slice(0, 900), slice(900, 1400), slice(1400, 1550)
IMAGE = (16, 16, 1)


def trunk(**options):
    return [L.Conv2D(12, 3, 2, activation="relu", **options), L.Flatten(), L.Dense(32, activation="relu")]


def through(x, stack):
    for layer in stack:
        x = layer(x)
    return x


def functional(*stack, shape=IMAGE, dtype=None):
    x = keras.Input(shape, dtype=dtype)
    return keras.Model(x, through(x, stack))


def softmax(classes=10):
    return L.Dense(classes, activation="softmax")


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = L.Dense(32, activation="relu"), L.Dense(10)

    def call(self, x):
        return ops.softmax(self.head(self.hidden(ops.reshape(x, (-1, 256)))))


class SelfCompiled(Subclassed):
    @tf.function
    def call(self, x):
        x = tf.reshape(x, (-1, 256))
        if tf.size(x) > 0:  # Needs AutoGraph.
            x = x * 1.0
        return self.head(self.hidden(x))


def residual():
    x = keras.Input(IMAGE)
    hidden = L.Conv2D(12, 3, 2, activation="relu")(x)
    block = [
        L.Conv2D(12, 3, padding="same"),
        L.BatchNormalization(momentum=0.8),
        L.ReLU(),
        L.Conv2D(12, 3, padding="same"),
    ]
    return keras.Model(
        x, through(L.Add()([hidden, through(hidden, block)]), [L.ReLU(), L.Flatten(), L.Dense(10), L.Softmax()])
    )


def attention():
    x = keras.Input(IMAGE)
    tokens = through(x, [L.Conv2D(24, 4, 4), L.Reshape((16, 24))])
    tokens = L.LayerNormalization()(tokens + L.MultiHeadAttention(2, 12)(tokens, tokens))
    return keras.Model(x, through(tokens, [L.Dense(24, activation="gelu"), L.Flatten(), softmax()]))


def shared():
    twice = L.Dense(32, activation="relu", name="twice")
    return functional(*trunk(), twice, twice, softmax())


def two_inputs(as_dict):
    inputs = {"picture": keras.Input(IMAGE, name="picture"), "ink": keras.Input((1,), name="ink")}
    head = softmax()(L.Concatenate()([through(inputs["picture"], trunk()), inputs["ink"]]))
    return keras.Model(inputs if as_dict else [inputs["ink"], inputs["picture"]], head)


def two_outputs():
    x = keras.Input(IMAGE)
    hidden = through(x, trunk())
    return keras.Model(x, {"digit": softmax()(hidden), "box": L.Dense(4)(hidden)})


def mixed_precision():
    half = {"dtype": "mixed_float16"}
    return functional(
        L.Flatten(**half), L.Dense(32, activation="relu", **half), L.Dense(10, activation="softmax", **half)
    )


def nested():
    backbone = keras.Sequential(trunk()[:2], name="backbone")
    return keras.Sequential([backbone, functional(L.Dense(32, activation="relu"), shape=(588,)), softmax()])


@cache
def signals():
    """Noisy waves of three frequencies."""
    rng, y = np.random.default_rng(0), Y % 3
    phase = rng.uniform(0, 6.3, (len(y), 1, 2))
    waves = np.sin(np.linspace(0, 6.3, 48)[:, None] * (2 + 0.4 * y)[:, None, None] + phase)
    return (waves + rng.normal(0, 0.03, waves.shape)).astype(np.float32), y


@cache
def sentences():
    """Twelve token ids, most of them from the class's own part of the vocabulary."""
    rng, y = np.random.default_rng(0), Y % 3
    own = 20 * y[:, None] + rng.integers(20, size=(len(y), 12))
    return np.where(rng.random(own.shape) < 0.8, own, rng.integers(60, size=own.shape)), y


@cache
def table():
    """The UCI digits as 64 whole-number columns, on scales from 1 to 1,000."""
    found, order = load_digits(), np.random.default_rng(0).permutation(1797)
    return (found.data * 10.0 ** (np.arange(64) % 4))[order].astype(np.float32), found.target[order]


def table_model():
    normalise = L.Normalization(mean=table()[0].mean(axis=0), variance=(16 * 10.0 ** (np.arange(64) % 4)) ** 2 / 8)
    return functional(normalise, L.Dense(48, activation="relu"), softmax(), shape=(64,))


INK = X.mean(axis=(1, 2))
LEVELS = np.rint(X * 255).astype(np.uint8)
PGD = "pgd:eps=0.2:steps=10"
# name: (build, inputs, labels, output kind, attack)
CASES = {
    "sequential without Input": (lambda: keras.Sequential([*trunk(), L.Dense(10)]), X, Y, "logits", PGD),
    "nested": (nested, X, Y, "softmax", PGD),
    "subclassed": (Subclassed, X, Y, "softmax", PGD),
    "call under tf.function": (SelfCompiled, X, Y, "logits", PGD),
    "shared layer": (shared, X, Y, "softmax", PGD),
    "residual": (residual, X, Y, "softmax", PGD),
    "attention": (attention, X, Y, "softmax", PGD),
    "recurrent": (lambda: functional(L.GRU(32), softmax(), shape=(16, 16)), X[..., 0], Y, "softmax", PGD),
    "flat pixels": (lambda: functional(*trunk()[2:], softmax(), shape=(256,)), X.reshape(-1, 256), Y, "softmax", PGD),
    "uint8": (lambda: functional(L.Rescaling(1 / 255), *trunk(), softmax(), dtype="uint8"), LEVELS, Y, "softmax", PGD),
    "mixed precision": (mixed_precision, X, Y, "softmax", PGD),
    "quantized": (lambda: functional(*trunk(), softmax()), X, Y, "softmax", PGD),
    "channels first": (
        lambda: functional(*trunk(data_format="channels_first"), softmax(), shape=(3, 16, 16)),
        np.repeat(X.transpose(0, 3, 1, 2), 3, axis=1),
        Y,
        "softmax",
        PGD,
    ),
    "any size": (
        lambda: functional(
            trunk()[0], L.Conv2D(32, 5, activation="relu"), L.GlobalMaxPooling2D(), softmax(), shape=(None, None, 1)
        ),
        X,
        Y,
        "softmax",
        PGD,
    ),
    "one sigmoid": (lambda: functional(*trunk(), L.Dense(1, activation="sigmoid")), X, Y % 2, "sigmoid", PGD),
    "multi-label": (
        lambda: functional(*trunk(), L.Dense(10, activation="sigmoid")),
        X,
        np.eye(10)[Y],
        "multi_label",
        PGD,
    ),
    "1000 classes": (lambda: functional(*trunk(), softmax(1000)), X, Y * 100, "softmax", PGD),
    "dict of inputs": (lambda: two_inputs(True), {"picture": X, "ink": INK}, Y, "softmax", PGD),
    "list of inputs": (lambda: two_inputs(False), [INK, X], Y, "softmax", PGD),
    "two outputs": (two_outputs, X, Y, "softmax", PGD),
    "table": (table_model, *table(), "softmax", PGD),
    "signal": (
        lambda: functional(L.Conv1D(16, 9, 2, activation="relu"), L.Flatten(), trunk()[2], softmax(3), shape=(48, 2)),
        *signals(),
        "softmax",
        PGD,
    ),
    "token ids": (
        lambda: functional(L.Embedding(60, 16), L.GlobalAveragePooling1D(), softmax(3), shape=(12,), dtype="int32"),
        *sentences(),
        "softmax",
        "substitute:share=0.6:steps=100",
    ),
}


def rows(x, part):
    return tree.map_structure(lambda array: array[part], x)


def trained(name):
    build, x, y, kind, _ = CASES[name]
    keras.utils.set_random_seed(0)
    model = build()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=kind == "logits")
    learner = keras.Model(model.input, model.output["digit"]) if name == "two outputs" else model
    if name == "call under tf.function":  # Keras cannot train through one.
        model(X[:1])
        model.set_weights(trained("subclassed").get_weights())
        return model
    learner.compile(keras.optimizers.Adam(0.01), "binary_crossentropy" if kind in ("sigmoid", "multi_label") else loss)
    learner.fit(rows(x, TRAIN), y[TRAIN], batch_size=60, epochs=8, verbose=0)
    if name == "quantized":
        model.quantize("int8")
    return model


@pytest.mark.parametrize("name", CASES)
def test_calibrates_saves_loads_guards_and_catches(name, tmp_path, monkeypatch):
    monkeypatch.setattr("guard.parts.perceptron._MEMBERS", 1)  # One network in each head is enough here, and quicker.
    _, x, y, kind, spec = CASES[name]
    model, fresh = trained(name), rows(x, FRESH)
    before, bare = model_state(model), model.predict(fresh, verbose=0)
    calibration = quick(model, rows(x, CLEAN), y[CLEAN], detectors=None)
    assert calibration.anatomy.output_kind == kind and calibration.anatomy.chosen
    calibration.save(tmp_path / "guard.joblib")
    guarded = private_guard(model, tmp_path / "guard.joblib")
    verdict = guarded.check(fresh)
    assert verdict.rejected.mean() < 0.14
    for found, expected in zip(tree.flatten(verdict.outputs), tree.flatten(bare), strict=True):
        tolerance = 0.02 if name in ("mixed precision", "quantized") else 1e-4
        np.testing.assert_allclose(found[verdict.accepted], expected[verdict.accepted], atol=tolerance)
    hostile = attack(model, fresh, y[FRESH], spec, limit=48, verbose=False)
    assert len(hostile.y) >= 15 and guarded.check(hostile.x).rejected.mean() >= 0.75
    assert model_state(model) == before


def test_inner_and_shared_layers_can_be_named():
    model = nested()
    model(X[:1])
    inner = model.layers[0].layers[0].name
    assert quick(model, X[:300], layers=[inner]).anatomy.chosen == [f"backbone/{inner}"]
    assert quick(shared(), X[:300], layers="twice#2, twice").anatomy.chosen == ["twice", "twice#2"]


def test_another_image_size_is_guarded_and_logged(caplog):
    model = CASES["any size"][0]()
    larger = np.pad(X[:5], ((0, 0), (2, 3), (0, 4), (0, 0)))
    verdict = private_guard(model, quick(model, X[:300], detectors="fusion,lid"), mode="monitor").check(larger)
    np.testing.assert_allclose(verdict.outputs, model.predict(larger, verbose=0), atol=1e-5)
    assert "budget was measured at (16, 16, 1)" in caplog.text


def test_large_images_are_surveyed_and_guarded_a_few_at_a_time():
    keras.utils.set_random_seed(0)
    stack = [L.Conv2D(8, 16, 16, activation="relu"), L.Flatten(), L.Dense(8), softmax(3)]
    model = functional(*stack, shape=(160, 160, 3))
    x = np.repeat(LEVELS[:220].repeat(10, axis=1).repeat(10, axis=2), 3, axis=3)
    calibration, fresh = quick(model, x, pixels="0-1"), x[:37] / np.float32(255)
    assert calibration.anatomy.output_kind == "softmax" and model.layers[1].name in calibration.anatomy.chosen
    found = private_guard(model, calibration, mode="monitor").predict(fresh)
    np.testing.assert_allclose(found, model(fresh), atol=1e-5)


def test_a_token_outside_the_vocabulary_is_invalid_alone():
    model, (x, _) = CASES["token ids"][0](), sentences()
    probe = x[:4].astype(float)
    probe[1, 0], probe[2, 0] = 60, 1.5
    assert (private_guard(model, quick(model, x[:300])).check(probe).reasons == "invalid").tolist() == [0, 1, 1, 0]


def test_a_keras_application_with_its_own_preprocessing():
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV3Small((32, 32, 3), 0.35, minimalistic=False, weights=None, classes=10)
    x = np.repeat(LEVELS[:250].repeat(2, axis=1).repeat(2, axis=2), 3, axis=3)
    calibration = quick(model, x)
    assert calibration.inputs.field.pixels == "0-255" and 4 <= len(calibration.anatomy.chosen) <= 6
    found = private_guard(model, calibration, mode="monitor").predict(x[:8])
    np.testing.assert_allclose(found, model.predict(x[:8], verbose=0), atol=1e-5)


def test_a_keras_hub_classifier_agrees_with_predict():
    hub = pytest.importorskip("keras_hub")
    keras.utils.set_random_seed(0)
    backbone = hub.models.ResNetBackbone([64], [3], [64, 16], [1, 1], [1, 2], "basic_block")
    converter = hub.layers.ResNetImageConverter(image_size=(12, 12), scale=1 / 64, offset=-2.0)
    model = hub.models.ResNetImageClassifier(
        backbone, 10, preprocessor=hub.models.ResNetImageClassifierPreprocessor(converter)
    )
    x = np.repeat(LEVELS[:300], 3, axis=3)
    expected = model.predict(x[:8], verbose=0)
    assert not np.allclose(model(x[:8].astype("float32")), expected, atol=0.01)
    guarded = private_guard(model, quick(model, x, detectors=None), mode="monitor")
    np.testing.assert_allclose(guarded.predict(x[:8]), expected, atol=1e-4)
    assert guarded.check(attack(model, x[:32], attack="pgd:eps=0.3", verbose=False).x).rejected.mean() > 0.75


def regression():
    model = functional(*trunk(), L.Dense(1))
    model.compile(loss="mse")
    return model


def batch_dependent():
    x = keras.Input(IMAGE)
    hidden = through(x, trunk())
    return keras.Model(x, L.Dense(10)(hidden - ops.mean(hidden, axis=0)))


def two_heads():
    x = keras.Input(IMAGE)
    hidden = through(x, trunk())
    return keras.Model(x, {"digit": softmax()(hidden), "parity": softmax(2)(hidden)})


@pytest.mark.parametrize(
    ("build", "error", "cause"),
    [
        (regression, ModelError, "regression"),
        (lambda: functional(L.Conv2D(3, 1, activation="softmax")), ModelError, "one score for each class"),
        (batch_dependent, ModelError, "changes with the rest of its batch"),
        (two_heads, OptionError, "digit, parity.*--output-name"),
        (lambda: functional(L.Hashing(4), shape=(1,), dtype="string"), ModelError, "Tokenise"),
        (lambda: functional(L.Flatten(), softmax(), shape=(8, 8, 3)), GuardError, r"\(n, 8, 8, 3\)"),
    ],
)
def test_what_cannot_be_guarded_is_refused_with_the_reason(build, error, cause):
    with pytest.raises(error, match=cause):
        quick(build(), X[:300])


def test_one_of_several_heads_can_be_named():
    assert quick(two_heads(), X[:300], output="parity").anatomy.classes == 2
