"""KD+BU as the review ran it on Tiny-ImageNet, whose victim has no dropout: a density alone, from training images."""

import keras
import numpy as np
from scipy.special import logsumexp
from sklearn.metrics.pairwise import euclidean_distances

from benchmarks.review.paper import Judgement
from benchmarks.review.per_attack import noisy_copies, per_attack
from benchmarks.review.study import Study
from guard.backend import bare_forms

_BANK, _BATCH = 4000, 64


def black_box_judgement(study: Study, *, batch_statistics: bool) -> Judgement:
    """With `batch_statistics`, normalisation is in training mode, on all-clean or all-attacked batches."""
    victim = study.victim
    model = keras.saving.load_model(victim.model_path, compile=False)  # A copy, since training mode changes it.
    trunk, top = model.layers
    hidden = keras.Model(top.input, top.layers[-2].output)
    read = bare_forms(lambda x: hidden(trunk(x, training=batch_statistics), training=batch_statistics))[0]

    def features(x: np.ndarray) -> np.ndarray:
        return np.concatenate([read(batch)[0] for batch in np.array_split(x, -(-len(x) // _BATCH))])

    images, labels = (part[:_BANK] for part in victim.training)
    bank = features(images)
    among = np.where(labels[:, None] == labels, euclidean_distances(bank), np.inf)
    bandwidth = np.median(np.sort(among, axis=1)[:, 1]) / 2

    def density(x: np.ndarray) -> np.ndarray:
        classmates = victim.answers(x)[:, None] == labels
        nearness = -euclidean_distances(features(x), bank, squared=True) / (2 * bandwidth**2)
        return logsumexp(nearness, axis=1, b=classmates / classmates.sum(axis=1, keepdims=True), keepdims=True)

    sets = {row: found.exact for row, found in study.sets.items() if row.threat == "black"}
    noisy = {spread: density(x) for spread, x in noisy_copies(study.kept[:150], sets).items()}
    return per_attack(density(study.kept), noisy, {row: (density(it.x), it.source) for row, it in sets.items()})
