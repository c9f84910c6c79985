"""The eight detectors as research code runs them: `model.predict` for each tap and copy, scikit-learn to score.

It exists to be timed. Banks, machines and networks have the sizes of the product's defaults, but the networks are
untrained and the classifiers learn arbitrary labels, since neither changes the time.
"""

from collections.abc import Callable
from typing import Any

import cv2
import keras
import numpy as np
from keras import layers
from scipy import ndimage, optimize, special
from scipy.spatial.distance import cdist, jensenshannon
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KernelDensity
from sklearn.svm import SVC, OneClassSVM

Score = Callable[[np.ndarray, np.ndarray], Any]
"""From images, and the model's answers on them, to scores."""


def predict(model: keras.Model, x: Any) -> np.ndarray:
    return model.predict(x, batch_size=64, verbose=0)


class Plain:
    """For a Sequential model. Each public method fits one detector, and returns its scoring function."""

    def __init__(self, model: keras.Model, x: np.ndarray, y: np.ndarray, taps: list[str]) -> None:
        self._model, self._x, self._y = model, x, y
        self._taps = [keras.Model(model.inputs[0], model.get_layer(name).output) for name in taps]
        self._banks = [self._read(at, x) for at in range(len(taps))]

    def _read(self, tap: int, x: np.ndarray, most: int = 4096) -> np.ndarray:
        values = predict(self._taps[tap], x)
        while values[0].size > most:
            values = (values[:, ::2, ::2] + values[:, 1::2, 1::2]) / 2
        return values.reshape(len(x), -1)

    def _regression(self, width: int) -> LogisticRegression:
        return LogisticRegression().fit(self._banks[-1][:, :width], self._y % 2)

    def kd_bu(self) -> Score:
        densities = [KernelDensity().fit(self._banks[-1][self._y == label]) for label in range(self._y.max() + 1)]
        hidden = self._model.inputs[0]
        for layer in self._model.layers:
            if isinstance(layer, layers.Dropout):
                layer = layers.Lambda(
                    lambda x, rate=layer.rate: keras.random.dropout(x, rate, seed=0), lambda shape: shape
                )
            hidden = layer(hidden)
        sampler, head = keras.Model(self._model.inputs[0], hidden), self._regression(2)

        def score(x: np.ndarray, answers: np.ndarray) -> Any:
            pairs = zip(self._read(-1, x), answers.argmax(axis=1), strict=True)
            density = [densities[label].score_samples(row[None])[0] for row, label in pairs]
            uncertainty = np.var([predict(sampler, x) for _ in range(8)], axis=0).mean(axis=1)
            return head.decision_function(np.c_[density, uncertainty])

        return score

    def lid(self) -> Score:
        head = self._regression(len(self._taps))

        def score(x: np.ndarray, answers: np.ndarray) -> Any:
            nearest = [np.sort(cdist(self._read(at, x), bank[:100]))[:, :20] for at, bank in enumerate(self._banks)]
            return head.decision_function(np.stack([-1 / np.log(r / r[:, -1:]).mean(axis=1) for r in nearest], axis=1))

        return score

    def nss(self) -> Score:
        svm = SVC(C=10).fit([_scene_statistics(image) for image in self._x], self._y % 2)
        return lambda x, answers: svm.decision_function([_scene_statistics(image) for image in x])

    def fs(self) -> Score:
        def score(x: np.ndarray, answers: np.ndarray) -> Any:
            levels = np.rint(x * 255).astype(np.uint8)
            denoised = np.stack([cv2.fastNlMeansDenoisingColored(image, None, 2, 2, 3, 13) for image in levels]) / 255
            copies = (np.rint(x * 31) / 31, ndimage.median_filter(x, (1, 2, 2, 1)), denoised)
            return np.max([np.abs(predict(self._model, copy) - answers).sum(axis=1) for copy in copies], axis=0)

        return score

    def magnet(self) -> Score:
        def conv(filters: int = 8) -> keras.Layer:
            return layers.Conv2D(filters, 3, padding="same", activation="sigmoid")

        a = keras.Sequential(
            [conv(), layers.AveragePooling2D(2), conv(), conv(), layers.UpSampling2D(), conv(), conv(3)]
        )
        b = keras.Sequential([conv(), conv(), conv(3)])

        def score(x: np.ndarray, answers: np.ndarray) -> Any:
            first, second = predict(a, x), predict(b, x)
            divergence = jensenshannon(answers, predict(self._model, first), axis=1)
            return ((first - x) ** 2).mean(axis=(1, 2, 3)), np.abs(second - x).mean(axis=(1, 2, 3)), divergence

        return score

    def dnr(self) -> Score:
        machines = {at: SVC().fit(self._banks[at], self._y) for at in (-3, -2, -1)}
        votes = np.hstack([svm.decision_function(self._banks[at]) for at, svm in machines.items()])
        combiner = OneVsRestClassifier(SVC()).fit(votes, self._y)
        return lambda x, answers: combiner.decision_function(
            np.hstack([svm.decision_function(self._read(at, x)) for at, svm in machines.items()])
        )

    def sfad(self) -> Score:
        classifiers = {at: _selective_classifier(self._taps[at].output.shape[1:]) for at in (-3, -2, -1)}
        combiner = keras.Sequential([layers.Dense(128, activation="relu"), layers.Dense(11)])
        return lambda x, answers: predict(
            combiner, np.hstack([predict(network, predict(self._taps[at], x)) for at, network in classifiers.items()])
        )

    def nic(self) -> Score:
        reducers = [PCA(128, random_state=0).fit(bank) for bank in self._banks]
        values = [reducer.transform(bank) for reducer, bank in zip(reducers, self._banks, strict=True)]
        probes = [LogisticRegression(max_iter=1000).fit(rows, self._y) for rows in values]

        def invariants(values: list[np.ndarray]) -> list[np.ndarray]:
            readings = [probe.predict_proba(rows) for probe, rows in zip(probes, values, strict=True)]
            return values + [np.hstack(readings[at : at + 2]) for at in range(len(readings) - 1)]

        machines = [OneClassSVM(nu=0.05).fit(rows) for rows in invariants(values)]

        def decisions(values: list[np.ndarray]) -> np.ndarray:
            return np.stack([m.decision_function(r) for m, r in zip(machines, invariants(values), strict=True)], axis=1)

        final = OneClassSVM(nu=0.1).fit(decisions(values))
        return lambda x, answers: final.decision_function(
            decisions([reducer.transform(self._read(at, x)) for at, reducer in enumerate(reducers)])
        )


def _selective_classifier(shape: tuple[int, ...]) -> keras.Model:
    def units(x: Any, widths: tuple[int, ...]) -> Any:
        for width in widths:
            x = layers.Conv2D(width, min(3, x.shape[1]), padding="same", activation="relu")(x)
        return x

    tapped = keras.Input(shape)
    entry = layers.Conv2D(128, 1)(layers.Reshape((1, 1, *shape)[-3:])(tapped))
    branches = [entry + units(entry, (64, 32, 8, 32, 64, 128)) for _ in range(2)]
    bottleneck = units(layers.Conv2D(64, 1)(layers.Concatenate()(branches)), (32, 32))
    return keras.Model(tapped, layers.Dense(11)(layers.Dense(64)(layers.Flatten()(bottleneck))))


def _scene_statistics(image: np.ndarray) -> list[float]:
    gray = image @ [0.2125, 0.7154, 0.0721]
    mean, square = (ndimage.gaussian_filter(part, 7 / 6, mode="constant", radius=3) for part in (gray, gray**2))
    m = (gray - mean) / (np.sqrt(np.abs(square - mean**2)) + 1 / 255)
    found = []
    for values in (m, m[:, 1:] * m[:, :-1], m[1:] * m[:-1], m[1:, 1:] * m[:-1, :-1], m[1:, :-1] * m[:-1, 1:]):
        left, right = np.mean(values[values < 0] ** 2), np.mean(values[values >= 0] ** 2)
        g = np.sqrt(left / right)
        ratio = min(np.abs(values).mean() ** 2 / (values**2).mean() * (g**3 + 1) * (g + 1) / (g**2 + 1) ** 2, 0.74)
        shape = optimize.brentq(
            lambda a, r: special.gamma(2 / a) ** 2 / special.gamma(1 / a) / special.gamma(3 / a) - r, 0.05, 20, (ratio,)
        )
        found += [shape, (np.sqrt(right) - np.sqrt(left)) * np.sqrt(ratio), left, right]
    return [found[0], (found[2] + found[3]) / 2, *found[4:]]
