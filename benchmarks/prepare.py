"""Make the victims that need no long training: python -m benchmarks.prepare FOLDER table|resnet50"""

import io
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import typer
from PIL import Image
from sklearn.datasets import load_digits


def table(folder: Path) -> None:
    """A tiny network on the UCI digits, as a table of 64 whole-number columns."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = x[order].astype(np.float32), y[order]
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(width, activation="relu") for width in (64, 32)]
    model = keras.Sequential([keras.Input((64,)), keras.layers.Rescaling(1 / 16), *hidden, keras.layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(x[:500], y[:500], epochs=60, verbose=0)
    model.save(folder / "table.keras")
    np.savez(folder / "table.npz", x_test=x[500:], y_test=y[500:])


def resnet50(folder: Path, photographs: int) -> None:
    """timm's pretrained ResNet-50 with its preprocessor, and imagenet_photos.parquet (columns image and label)."""
    import keras_hub

    keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet50.a1_in1k").save(folder / "resnet50.keras")
    photos = pd.read_parquet(folder / "imagenet_photos.parquet")[:photographs]
    x = np.stack([np.asarray(Image.open(io.BytesIO(image)).convert("RGB")) for image in photos["image"]])
    np.savez(folder / "resnet50.npz", x_test=x.astype(np.float16), y_test=photos["label"].to_numpy())  # 0-255, exactly.


def main(folder: Path, name: str, photographs: int = 2400) -> None:
    resnet50(folder, photographs) if name == "resnet50" else table(folder)


if __name__ == "__main__":
    typer.run(main)
