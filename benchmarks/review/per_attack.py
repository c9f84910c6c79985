"""How the review trains KD+BU and LID: a regression for each attack, told the attack in advance, cut at one half."""

from collections.abc import Iterable

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.review.cells import Judged
from benchmarks.review.rows import Row

_FOLDS = 5


def noisy_copies(images: np.ndarray, rows: Iterable[Row]) -> dict[float, np.ndarray]:
    noise = np.random.default_rng(0).standard_normal(images.shape, np.float32)
    return {spread: np.clip(images + spread * noise, 0, 1) for spread in sorted({row.noise for row in rows})}


def per_attack(
    clean: np.ndarray, noisy: dict[float, np.ndarray], attacked: dict[Row, tuple[np.ndarray, np.ndarray]]
) -> dict[Row, tuple[Judged, Judged]]:
    """From features. Row i of `clean` and `noisy` comes from image i, and `attacked` pairs features with sources.

    Cross-validation by source image stands in for the review's one split, so that small samples are used in full.
    A gray-box row is judged by the regression of its white-box row.
    """
    taught = {row.name: found for row, found in attacked.items() if row.threat != "gray"}
    judgement = {}
    for row, (features, sources) in attacked.items():
        benign = [(each, np.arange(len(each))) for each in (clean, noisy[row.noise])]
        groups = [*benign, taught.get(row.name, (features, sources))]
        clean_scores, scores = np.zeros(len(clean)), np.zeros(len(features))
        for fold in range(_FOLDS):
            lessons = [each[origins % _FOLDS != fold] for each, origins in groups]
            if not (sizes := np.array([len(each) for each in lessons])).all():
                continue
            scaler = StandardScaler().fit(np.vstack(lessons))
            # As in the review, clean, noisy and attacked images weigh a third each.
            weights, hostile = np.repeat(sizes.mean() / sizes, sizes), np.repeat([0, 0, 1], sizes)
            fit = LogisticRegression(max_iter=500).fit(scaler.transform(np.vstack(lessons)), hostile, weights)
            for out, (each, origins) in ((clean_scores, benign[0]), (scores, (features, sources))):
                if (held := origins % _FOLDS == fold).any():
                    out[held] = fit.decision_function(scaler.transform(each[held]))
        judgement[row] = Judged(clean_scores, clean_scores > 0), Judged(scores, scores > 0)
    return judgement
