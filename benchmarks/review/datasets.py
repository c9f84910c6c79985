"""Each data set as NAME.npz: 8-bit `x_train` and `x_test`, channels last, with `y_train` and `y_test`."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from PIL import Image
from scipy.io import loadmat

from guard.files import replacing

Split = tuple[np.ndarray, np.ndarray]
_SOURCES = {
    "svhn": ("test_32x32.mat", "train_32x32.mat and test_32x32.mat from http://ufldl.stanford.edu/housenumbers"),
    "tiny-imagenet": ("tiny-imagenet-200", "the contents of http://cs231n.stanford.edu/tiny-imagenet-200.zip"),
}


def ensure_data(folder: Path, name: str) -> None:
    path = folder / f"{name}.npz"
    if path.exists():
        return
    if name in _SOURCES and not (folder / _SOURCES[name][0]).exists():
        raise SystemExit(f"{path} is missing. To make it, put {_SOURCES[name][1]} in {folder}.")
    readers = {"mnist": keras.datasets.mnist.load_data, "cifar10": keras.datasets.cifar10.load_data}
    readers |= {"svhn": lambda: _svhn(folder), "tiny-imagenet": lambda: _tiny_imagenet(folder / "tiny-imagenet-200")}
    arrays: dict[str, Any] = {}
    for split, (x, y) in zip(("train", "test"), readers[name](), strict=True):
        arrays |= {f"x_{split}": x.reshape(*x.shape[:3], -1), f"y_{split}": y.ravel()}
    with replacing(path) as file:
        np.savez(file, **arrays)


def _svhn(folder: Path) -> list[Split]:
    splits = [loadmat(folder / f"{split}_32x32.mat") for split in ("train", "test")]
    # The digit 0 has the label 10. Like the other sets, the test split has 10,000 images.
    return [
        (np.moveaxis(split["X"], -1, 0)[:most], split["y"][:most] % 10)
        for split, most in zip(splits, (None, 10_000), strict=True)
    ]


def _tiny_imagenet(root: Path) -> list[Split]:
    """The test images have no public labels, so the validation images stand in."""
    classes = sorted(path.name for path in (root / "train").iterdir())
    train = [(path, path.parts[-3]) for path in sorted(root.glob("train/*/images/*.JPEG"))]
    listed = pd.read_csv(root / "val/val_annotations.txt", sep="\t", header=None)
    test = [(root / "val/images" / file, wnid) for file, wnid in zip(listed[0], listed[1], strict=True)]

    def shuffled(images: list[tuple[Path, str]]) -> Split:
        images = [images[at] for at in np.random.default_rng(0).permutation(len(images))]
        x = np.stack([np.asarray(Image.open(path).convert("RGB")) for path, _ in images])
        return x, np.searchsorted(classes, [wnid for _, wnid in images])

    return [shuffled(train), shuffled(test)]
