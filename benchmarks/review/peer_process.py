"""Train, run and time one library's detectors: python peer_process.py art|alibi MODEL INPUT.npz OUTPUT.npz

alibi-detect needs an environment of its own, so this file imports nothing of the product.
"""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

Score = Callable[[np.ndarray], np.ndarray]
Trainer = Callable[[keras.Model, Any], Score]
_BATCH = 64


def _small_network(shape: tuple[int, ...], classes: int, activation: str | None) -> keras.Model:
    body: list[keras.Layer] = []
    for filters in (32, 64, 64) if len(shape) == 3 else ():
        body += [layers.Conv2D(filters, 3, 2, "same"), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    head = [layers.Flatten(), layers.Dropout(0.2), layers.Dense(128, "relu"), layers.Dense(classes, activation)]
    return keras.Sequential([keras.Input(shape), *body, *head])


def adversarial_autoencoder(model: keras.Model, data: Any) -> Score:
    """It learns to reconstruct first, which is cheap, and then to keep the model's answers, as its paper has it."""
    from alibi_detect.ad import AdversarialAE

    x, epochs = data["fit"], int(data["epochs"])
    down = [layers.Conv2D(filters, 4, 2, "same", activation="relu") for filters in (32, 32)]
    up = [layers.Conv2DTranspose(32, 4, 2, "same", activation="relu"), layers.Conv2DTranspose(x.shape[3], 4, 2, "same")]
    narrow = layers.Conv2D(2 * x.shape[3], 1)
    autoencoder = keras.Sequential([keras.Input(x.shape[1:]), layers.Rescaling(1, -0.5), *down, narrow, *up])
    autoencoder.add(layers.Rescaling(1, 0.5))
    autoencoder.compile(keras.optimizers.Adam(2e-3), "mse")
    autoencoder.fit(x, x, 32, 2 * epochs + 4, verbose=0)
    detector = AdversarialAE(threshold=0.0, ae=autoencoder, model=model)
    detector.fit(x, optimizer=keras.optimizers.Adam(2e-4), epochs=epochs, batch_size=32, verbose=False)
    return detector.score


def distillation(model: keras.Model, data: Any) -> Score:
    """The student meets the model's answers through Keras, which asks for them once and not in every epoch."""
    from alibi_detect.ad import ModelDistillation

    x = data["fit"]
    student = _small_network(x.shape[1:], model.output_shape[1], "softmax")
    student.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, 25 * len(x) // 32)), "kld")
    student.fit(x, model.predict(x, verbose=0), 32, 25, verbose=0)
    return ModelDistillation(threshold=0.0, distilled_model=student, model=model).score


def _classifier(model: keras.Model, **training: Any) -> Any:
    from art.estimators.classification import TensorFlowV2Classifier

    return TensorFlowV2Classifier(model, model.output_shape[1], model.input_shape[1:], **training)


def _binary(shape: tuple[int, ...]) -> Any:
    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    return _classifier(_small_network(shape, 2, None), loss_object=loss, optimizer=keras.optimizers.Adam())


def _taught(detector: Any, data: Any) -> Score:
    hostile, clean = data["hostile"], data["fit"][: 2 * len(data["hostile"])]
    order = np.random.default_rng(0).permutation(len(clean) + len(hostile))
    labels = np.eye(2, dtype=np.float32)[np.repeat([0, 1], [len(clean), len(hostile)])]
    detector.fit(np.concatenate([clean, hostile])[order], labels[order], batch_size=_BATCH, nb_epochs=20)
    return lambda x: detector.detect(x)[0]["predictions"] @ [-1, 1]


def _last_hidden(model: keras.Model) -> int:
    """ART reaches only the top-level layers of a Sequential model."""
    return len(model.layers) - 2


def binary_input(model: keras.Model, data: Any) -> Score:
    from art.defences.detector.evasion import BinaryInputDetector

    return _taught(BinaryInputDetector(_binary(model.input_shape[1:])), data)


def binary_activation(model: keras.Model, data: Any) -> Score:
    from art.defences.detector.evasion import BinaryActivationDetector

    inner = _binary(model.layers[_last_hidden(model)].output.shape[1:])
    return _taught(BinaryActivationDetector(_classifier(model), inner, _last_hidden(model)), data)


def subset_scanning(model: keras.Model, data: Any) -> Score:
    from art.defences.detector.evasion import SubsetScanningDetector

    detector = SubsetScanningDetector(_classifier(model), data["fit"][:1500], _last_hidden(model), verbose=False)
    return lambda x: detector.detect(x)[0]["scores"]


# Each detector, and whether its call yields the model's answer too.
LIBRARIES: dict[str, dict[str, tuple[Trainer, bool]]] = {
    "alibi": {"alibi AdversarialAE": (adversarial_autoencoder, True), "alibi ModelDistillation": (distillation, True)},
    "art": {
        "ART BinaryInput": (binary_input, False),
        "ART BinaryActivation": (binary_activation, False),
        "ART SubsetScanning": (subset_scanning, False),
    },
}


def _milliseconds(call: Callable[[np.ndarray], Any], x: np.ndarray, size: int) -> float:
    batches = np.resize(x, (24 if size == 1 else 2, size, *x.shape[1:]))
    call(batches[0])
    started = time.perf_counter()
    for batch in batches:
        call(batch)
    return 1e3 * (time.perf_counter() - started) / len(batches)


def _measured(library: str, model: keras.Model, data: Any) -> Iterator[tuple[str, np.ndarray]]:
    x, compiled = data["scored"], tf.function(lambda batch: model(batch, training=False))
    for name, (train, answers) in LIBRARIES[library].items():
        keras.utils.set_random_seed(0)
        started = time.perf_counter()
        score = train(model, data)
        costs = [time.perf_counter() - started]
        for size in (1, _BATCH):
            bare = _milliseconds(lambda batch: compiled(batch).numpy(), x, size)
            costs += [bare, _milliseconds(score, x, size) / bare + (not answers)]
        yield f"{name}/costs", np.array(costs)
        yield f"{name}/scores", np.concatenate([score(x[at : at + 256]) for at in range(0, len(x), 256)])
        print(f"{name}: trained in {costs[0]:.0f} s", flush=True)


if __name__ == "__main__":
    library, model_path, source, destination = sys.argv[1:]
    found = _measured(library, keras.saving.load_model(model_path, compile=False), dict(np.load(source)))
    arrays: dict[str, Any] = dict(found)
    np.savez(destination, **arrays)
