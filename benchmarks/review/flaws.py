"""LID and NIC as the review's code ran them, and again with one flaw removed. None of this is in the product."""

from collections.abc import Callable
from itertools import pairwise

import keras
import numpy as np
from scipy.special import softmax
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel
from sklearn.svm import OneClassSVM

from benchmarks.review.cells import Judged, cell, record_cells
from benchmarks.review.per_attack import noisy_copies, per_attack
from benchmarks.review.study import Study

_BATCH, _TRAINING_IMAGES, _WIDEST, _LAST_LAYERS = 100, 500, 5000, 50
Layers = list[np.ndarray]


def run(study: Study) -> None:
    read = _layer_reader(study.victim.model)
    sets = {row: found.exact for row, found in study.sets.items()}
    # One batch of the review's: 100 clean images, and the attacks made from them.
    picks = {row: np.flatnonzero(found.source < _BATCH) for row, found in sets.items()}
    batch = study.victim.kept[0][:_BATCH]
    own, other = read(batch), read(study.victim.kept[0][_BATCH : 2 * _BATCH])
    lid = _lid(own, other, k=20 if study.name in ("mnist", "svhn") else 30)
    nic = _Nic(read(study.victim.training[0][:_TRAINING_IMAGES]))
    clean, attacked, nic_cells = lid(own), {}, []
    noisy = {spread: lid(read(x)) for spread, x in noisy_copies(batch, sets).items()}
    unseen = [np.vstack(pair) for pair in zip(own, other, strict=True)]
    unseen_by_own_probes, unseen_by_new_probes = nic.judge(unseen), nic.judge(unseen, redrawn=True)
    for row, found in sets.items():
        layers = read(found.x[picks[row]])
        attacked[row] = lid(layers)
        by_new_probes, by_own_probes = nic.judge(layers, redrawn=True), nic.judge(layers)
        nic_cells += [
            cell(row, "NIC as published", nic.on_training_images, by_new_probes),
            cell(row, "NIC, clean images treated like attacks", unseen_by_new_probes, by_new_probes),
            cell(row, "NIC, also the same probes throughout", unseen_by_own_probes, by_own_probes),
        ]
    cells = []
    for at, name in enumerate(("LID as published", "LID, no original in the batch")):
        paired = {row: (features[at], sets[row].source[picks[row]]) for row, features in attacked.items()}
        judgement = per_attack(clean[at], {spread: each[at] for spread, each in noisy.items()}, paired)
        cells += [cell(row, name, *pair) for row, pair in judgement.items()]
    record_cells(study, "paper", cells + nic_cells, file="flaws")


def _layer_reader(model: keras.Model) -> Callable[[np.ndarray], Layers]:
    """The input and the last 50 layers, flattened."""
    nested = isinstance(model.layers[-1], keras.Model)
    top = model.layers[-1] if nested else model
    taps = keras.Model(top.inputs[0], [layer.output for layer in top.layers[-_LAST_LAYERS:]])
    whole = keras.Model(model.inputs[0], taps(model.layers[-2].output)) if nested else taps

    def read(x: np.ndarray) -> Layers:
        layers = [x, *whole.predict(x if len(x) else np.zeros((1, *x.shape[1:])), verbose=0)]
        return [layer[: len(x)].reshape(len(x), np.prod(layer.shape[1:])) for layer in layers]

    return read


def _lid(own: Layers, other: Layers, k: int) -> Callable[[Layers], list[np.ndarray]]:
    """Against the batch of originals, less the nearest; and against other images."""

    def estimate(rows: np.ndarray, bank: np.ndarray, dropped: int) -> np.ndarray:
        centre = bank.mean(axis=0)
        rows, bank = rows - centre, bank - centre
        squares = np.einsum("ij,ij->i", rows, rows)[:, None] - 2 * rows @ bank.T + np.einsum("ij,ij->i", bank, bank)
        near = np.sqrt(np.sort(np.maximum(squares, 1e-24), axis=1)[:, dropped : dropped + k])
        return 1 / np.maximum(-np.log(near / near[:, -1:]).mean(axis=1), 1e-3)

    return lambda layers: [
        np.column_stack([estimate(rows, bank, dropped) for rows, bank in zip(layers, banks, strict=True)])
        for banks, dropped in ((own, 1), (other, 0))
    ]


class _OneClass:
    def __init__(self, rows: np.ndarray, nu: float, gamma: float = 0) -> None:
        self._rows, self._gamma = rows.astype(np.float64), gamma or 1 / (rows.shape[1] * rows.var() + 1e-12)
        self._svm = OneClassSVM(kernel="precomputed", nu=nu).fit(rbf_kernel(self._rows, gamma=self._gamma))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        squares = euclidean_distances(rows.astype(np.float64), self._rows, squared=True)
        return self._svm.decision_function(np.exp(-self._gamma * squares))


class _Nic:
    """Untrained probes, and a gamma of 1 on raw layers. A random 5,000 of a layer's values stand in for its PCA."""

    def __init__(self, training: Layers) -> None:
        self._rng = np.random.default_rng(0)
        self._columns = [self._rng.permutation(layer.shape[1])[:_WIDEST] for layer in training[1:]]
        layers = self._narrowed(training)
        self._probes = self._new_probes()
        self._values = [_OneClass(layer, 0.01, gamma=1) for layer in layers]
        self._pairs = [_OneClass(pair, 0.1) for pair in self._readings(layers, self._probes)]
        decisions = self._decisions(layers, self._probes)
        self._final = _OneClass(decisions[: (cut := int(0.8 * len(decisions)))], 0.1)
        self.on_training_images = self._judged(decisions[cut:])

    def judge(self, layers: Layers, *, redrawn: bool = False) -> Judged:
        if not len(layers[0]):
            return Judged(np.zeros(0), np.zeros(0, bool))
        return self._judged(self._decisions(self._narrowed(layers), self._new_probes() if redrawn else self._probes))

    def _judged(self, decisions: np.ndarray) -> Judged:
        scores = -self._final(decisions)
        return Judged(scores, scores > 0)

    def _narrowed(self, layers: Layers) -> Layers:
        return [layer[:, columns] for layer, columns in zip(layers[1:], self._columns, strict=True)]

    def _new_probes(self) -> Layers:
        """As Keras initialises a Dense layer of 10 units."""
        return [self._rng.uniform(-1, 1, (len(each), 10)) * np.sqrt(6 / (len(each) + 10)) for each in self._columns]

    def _readings(self, layers: Layers, probes: Layers) -> Layers:
        each = [softmax(layer @ probe, axis=1) for layer, probe in zip(layers, probes, strict=True)]
        return [np.hstack(pair) for pair in pairwise(each)]

    def _decisions(self, layers: Layers, probes: Layers) -> np.ndarray:
        machines = zip([*self._values, *self._pairs], [*layers, *self._readings(layers, probes)], strict=True)
        return np.column_stack([machine(rows) for machine, rows in machines])
