"""Train the review's victims, NAME.keras, and the gray-box attacker's surrogates, NAME-surrogate.keras.

All take floats from 0 to 1, end in a softmax, and see only the training split.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers

_BATCH, _QUICK_IMAGES = 128, 2000
_EPOCHS = {"mnist": 10, "svhn": 30, "cifar10": 60, "tiny-imagenet": 3}
# Each pretrained network, and the layer after which it is tuned.
_PRETRAINED = {False: ("densenet201.tv_in1k", "transition3_pool"), True: ("resnet18.a1_in1k", "stack2_block1_out")}
_IMAGENET_MEAN, _IMAGENET_SPREAD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def ensure_model(folder: Path, name: str, *, surrogate: bool, quick: bool = False) -> None:
    path = folder / f"{name}{'-surrogate' * surrogate}.keras"
    if path.exists():
        return
    with np.load(folder / f"{name}.npz") as stored:
        rows = slice(_QUICK_IMAGES if quick else None)
        x, y = stored["x_train"][rows] / np.float32(255), stored["y_train"][rows].astype(np.int32)
    keras.utils.set_random_seed(int(surrogate))
    make = _fine_tuned if name == "tiny-imagenet" else _from_scratch
    unfinished = path.with_suffix(".unfinished.keras")
    make(name, x, y, _EPOCHS[name], surrogate).save(unfinished)
    unfinished.replace(path)


def _from_scratch(name: str, x: np.ndarray, y: np.ndarray, epochs: int, surrogate: bool) -> keras.Model:
    body = _cifar_body() if name == "cifar10" else _digits_body((256, 256) if name == "mnist" else (512, 128))
    if surrogate:
        body.append(layers.Dropout(0.4 if name == "cifar10" else 0.5))
    model = keras.Sequential([keras.Input(x.shape[1:]), *body, layers.Dense(int(y.max()) + 1, "softmax")])
    changes = [layers.RandomRotation(15 / 360), layers.RandomTranslation(0.1, 0.1)]
    flips = [layers.RandomFlip("horizontal")] if name == "cifar10" else []
    fit(keras.Sequential([keras.Input(x.shape[1:]), *changes, *flips, model]), x, y, epochs)
    return model


def _digits_body(widths: tuple[int, int]) -> list[keras.Layer]:
    body = []
    for filters in (32, 64):
        body += [*(layers.Conv2D(filters, 3, padding="same", activation="relu") for _ in range(2)), layers.MaxPool2D()]
    first, second = (layers.Dense(width, "relu") for width in widths)
    return [*body, layers.Flatten(), first, layers.Dropout(0.3), second]


def _cifar_body() -> list[keras.Layer]:
    body = []
    for block, convolutions in enumerate(((64, 64), (128, 128), (256, 256), (512,)), 1):
        for filters in convolutions:
            body += [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
        body += [layers.MaxPool2D(), layers.Dropout(block / 10)]
    return [*body, layers.Flatten(), layers.Dense(512)]


def _fine_tuned(name: str, x: np.ndarray, y: np.ndarray, epochs: int, surrogate: bool) -> keras.Model:
    """Only the last stage is tuned, on features computed once: all layers would take days on two cores."""
    import keras_hub

    preset, cut = _PRETRAINED[surrogate]
    backbone = keras_hub.models.Backbone.from_preset(f"hf://timm/{preset}", image_shape=x.shape[1:])
    middle = backbone.get_layer(cut).output
    normalise = layers.Rescaling((1 / _IMAGENET_SPREAD).tolist(), (-_IMAGENET_MEAN / _IMAGENET_SPREAD).tolist())
    trunk = keras.Sequential([keras.Input(x.shape[1:]), normalise, keras.Model(backbone.input, middle)], name="trunk")
    head = layers.Dense(int(y.max()) + 1, "softmax", kernel_initializer="zeros")
    top = keras.Model(middle, head(layers.GlobalAveragePooling2D()(backbone.output)), name="top")
    for layer in top.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.9  # The statistics are those of larger images, and have few steps in which to move.
    fit(top, trunk.predict(x, batch_size=32, verbose=2), y, epochs)
    uncompiled = keras.Model(top.input, top.output, name="top")  # So that the optimizer's state is not saved.
    return keras.Sequential([keras.Input(x.shape[1:]), trunk, uncompiled])


def fit(model: keras.Model, x: np.ndarray, y: np.ndarray, epochs: int) -> None:
    steps = epochs * -(-len(x) // _BATCH)
    schedule = keras.optimizers.schedules.CosineDecay(0.0, steps, warmup_target=1e-3, warmup_steps=steps // 20)
    model.compile(keras.optimizers.AdamW(schedule, 0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, _BATCH, epochs, verbose=2)
