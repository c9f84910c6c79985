"""`guard demo`: the whole path on scikit-learn's handwritten digits, with no download."""

from pathlib import Path

import keras
import numpy as np
from keras import layers
from PIL import Image
from prometheus_client import CollectorRegistry, generate_latest

from calibrate.attacks.runner import attack
from calibrate.cli import text
from calibrate.pipeline import calibrate
from guard import Guard, Rejected
from guard.files import require_new_folder

_SIDE = 16


def digits() -> tuple[np.ndarray, np.ndarray]:
    """1,797 digits (Alpaydin and Kaynak, UCI), shuffled, as 8-bit images scaled to 0-1."""
    from sklearn.datasets import load_digits

    found = load_digits()
    pictures = (Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in found.images)
    x = np.stack([np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)) for picture in pictures])
    order = np.random.default_rng(0).permutation(len(x))
    return (x[order, ..., None] / np.float32(255)), found.target[order]


def train_classifier(x: np.ndarray, y: np.ndarray) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            layers.Conv2D(16, 3, padding="same", activation="relu", name="conv1"),
            layers.MaxPooling2D(name="pool1"),
            layers.Conv2D(32, 3, padding="same", activation="relu", name="conv2"),
            layers.MaxPooling2D(name="pool2"),
            layers.Flatten(name="flatten"),
            layers.Dense(64, activation="relu", name="dense_1"),
            layers.Dropout(0.3, name="dropout"),
            layers.Dense(10, activation="softmax", name="head"),
        ],
        name="digits",
    )
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=20, verbose=0)
    return model


def run_demo(keep: Path | None) -> None:
    if keep:
        require_new_folder(keep)
    x, y = digits()
    train, clean, fresh = slice(0, 600), slice(600, 1500), slice(1500, None)
    print("1. Training a small classifier on 600 handwritten digits.", flush=True)
    model = train_classifier(x[train], y[train])

    print("\n2. Calibrating on 900 other digits, with a 5% false-alarm budget.\n", flush=True)
    calibration = calibrate(model, x[clean], y[clean], fpr=0.05)
    text.calibration(calibration.summary())

    print(f"\n3. Attacking {len(x[fresh])} fresh digits with PGD.", flush=True)
    attacked = attack(model, x[fresh], y[fresh], "pgd:eps=0.15")
    print(f"The bare model got {attacked.tried} of them right. The attack turned {len(attacked.y)} of those wrong.")

    print("\n4. The one line: model = Guard(model, calibration)")
    registry = CollectorRegistry()
    guarded = Guard(model, calibration, registry=registry)
    for name, inputs in (("clean", x[fresh]), ("attacked", attacked.x)):
        rejected = guarded.check(inputs).rejected
        print(f"It rejected {rejected.sum()} of {len(rejected)} {name} digits ({rejected.mean():.0%}).")
    try:
        guarded.predict(attacked.x[:8])
    except Rejected as error:
        print(f"predict() on eight attacks raised guard.Rejected: {error}")

    print("\n5. What Prometheus would scrape:")
    print(
        *(line for line in generate_latest(registry).decode().splitlines() if line.startswith("guard_inputs_total")),
        sep="\n",
    )
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        model.save(keep / "model.keras")
        calibration.save(keep / "guard.joblib")
        np.savez(keep / "clean.npz", x=x[clean], y=y[clean])
        np.savez(keep / "fresh.npz", x=x[fresh], y=y[fresh])
        attacked.save(keep / "attacked.npz")
        print(f"\nThe model, its calibration and the data are in {keep}.")
    print("\nNext, with your own model: guard calibrate MODEL DATA -o guard.joblib")
