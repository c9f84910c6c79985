"""Make the victims beyond the review's: python -m benchmarks.prepare NAME FOLDER"""

import io
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import typer
from keras import layers
from PIL import Image
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.utils import Bunch

from benchmarks.review.datasets import ensure_data
from benchmarks.review.training import fit
from guard.backend import Tensor

app = typer.Typer()


@app.command()
def table(folder: Path) -> None:
    """A tiny network on the UCI digits, as a table of 64 whole-number columns."""
    _train_on_table(folder, "table", load_digits(), 500, lambda _: layers.Rescaling(1 / 16))


@app.command()
def tumours(folder: Path) -> None:
    """The same network on the UCI Wisconsin breast cancer table: 30 measurements, on scales from 0.003 to 900."""

    def standardising(x: np.ndarray) -> keras.Layer:
        return layers.Normalization(mean=x.mean(axis=0), variance=x.var(axis=0))

    _train_on_table(folder, "tumours", load_breast_cancer(), 120, standardising)


def _train_on_table(
    folder: Path, name: str, data: Bunch, rows: int, scaler: Callable[[np.ndarray], keras.Layer]
) -> None:
    order = np.random.default_rng(0).permutation(len(data.target))
    x, y = data.data[order].astype(np.float32), data.target[order]
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(width, activation="relu") for width in (64, 32)]
    model = keras.Sequential([keras.Input(x.shape[1:]), scaler(x[:rows]), *hidden, layers.Dense(int(y.max()) + 1)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x[:rows], y[:rows], epochs=60, verbose=0)
    model.save(folder / f"{name}.keras")
    np.savez(folder / f"{name}.npz", x_test=x[rows:], y_test=y[rows:])


@app.command()
def resnet50(folder: Path, photographs: int = 2000) -> None:
    """timm's pretrained ResNet-50 with its preprocessor, and imagenet_photos.parquet (columns image and label)."""
    import keras_hub

    keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet50.a1_in1k").save(folder / "resnet50.keras")
    photos = pd.read_parquet(folder / "imagenet_photos.parquet")[:photographs]
    x = np.stack([np.asarray(Image.open(io.BytesIO(image)).convert("RGB")) for image in photos["image"]])
    np.savez(folder / "resnet50.npz", x_test=x.astype(np.float16), y_test=photos["label"].to_numpy())  # 0-255, exactly.


@app.command()
def residual(folder: Path) -> None:
    """A small residual network on CIFAR-10."""

    def convolved(x: Tensor, filters: int, stride: int = 1) -> Tensor:
        return layers.BatchNormalization(momentum=0.9)(layers.Conv2D(filters, 3, stride, "same")(x))

    keras.utils.set_random_seed(0)
    x = image = keras.Input((32, 32, 3))
    for filters in (24, 48, 96):
        x = layers.ReLU()(convolved(x, filters, 2))
        x = layers.ReLU()(x + convolved(layers.ReLU()(convolved(x, filters)), filters))
    _train_on_cifar(folder, "residual", image, layers.GlobalAveragePooling2D()(x))


@app.command()
def attention(folder: Path) -> None:
    """A small vision transformer on CIFAR-10. A convolution over the patches gives them their positions."""
    keras.utils.set_random_seed(0)
    image = keras.Input((32, 32, 3))
    x = layers.Conv2D(64, 8, 6, activation="gelu")(layers.Rescaling(4, -2)(image))
    x = layers.Reshape((25, 64))(x + layers.DepthwiseConv2D(3, padding="same")(x))
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 32)(normal, normal)
        x = x + layers.Dense(64)(layers.Dense(128, "relu")(layers.LayerNormalization()(x)))
    _train_on_cifar(folder, "attention", image, layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x)))


def _train_on_cifar(folder: Path, name: str, image: Tensor, features: Tensor) -> None:
    ensure_data(folder, "cifar10")
    stored, model = np.load(folder / "cifar10.npz"), keras.Model(image, layers.Dense(10, "softmax")(features))
    fit(model, stored["x_train"] / np.float32(255), stored["y_train"], epochs=2)
    model.save(folder / f"{name}.keras")
    np.savez(folder / f"{name}.npz", **stored)


if __name__ == "__main__":
    app()
