"""The `paper` protocol: the product's evidence under the review's own training sets and thresholds, unrounded."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

from benchmarks.review.cells import Judged, cell, record_cells
from benchmarks.review.crafting import piece
from benchmarks.review.fits import Fit, evidence, fitted, verdicts
from benchmarks.review.per_attack import noisy_copies, per_attack
from benchmarks.review.rows import DATASETS, Row
from benchmarks.review.study import PUBLISHED, Study
from calibrate import Splits

Judgement = dict[Row, tuple[Judged, Judged]]
"""For each row, the clean and the attacked images."""

# For each data set in turn.
_MAGNET = (([0, 1], 0.1), ([0], 0.5), ([2], 0.5), ([0, 1], 0.5))  # Which of its scores count, and each one's tail.
SFAD = ((1.0, 1.2, 6), (0.9, 9, 4), (0.9, 3, 4), (0.8, 3, 2.5))  # Coverage; confidence and gate percentiles.
_NSS_SHARES = {True: (2, 10, 18, 30, 30, 10), False: (30, 30, 10, 10, 10, 10)}  # On MNIST, and elsewhere.
_NSS_SIZES, _NSS_IMAGES, _REVIEW_IMAGES = (8, 16, 32, 64, 80, 128), 300, 9000
_FEW_IMAGES, _MOST_TRAINING_IMAGES = 400, 5000


def run(study: Study) -> None:
    cells = [cell(row, name, *pair) for name, found in judgements(study).items() for row, pair in found.items()]
    if cells:
        record_cells(study, "paper", cells)


def images_of(study: Study) -> list[np.ndarray]:
    return [study.kept, *(found.exact.x for found in study.sets.values())]


def judgements(study: Study) -> dict[str, Judgement]:
    fits, sets = paper_fits(study), images_of(study)
    seen = evidence(study.victim, [fit for fit in fits if fit.name != "nic"], sets)
    return {fit.name: _RULES[fit.name](study, fit, seen.get(fit.name, sets)) for fit in fits}


def paper_fits(study: Study) -> list[Fit]:
    """With the review's options, on the data that it used."""
    victim, name = study.victim, study.name
    from_calibration_images = {"kd_bu": "kd_bu", "nss": "nss"}
    from_a_few = {
        "lid": f"lid:k={20 if name in ('mnist', 'svhn') else 30}:every_layer={name != 'tiny-imagenet'}",
        "fs": f"fs:bits={1 if name == 'mnist' else 5}",
    }
    from_training_images = {
        "magnet": f"magnet:temperature={40 if name == 'svhn' else 0}",
        "dnr": f"dnr:c={100 if name == 'mnist' else 1}",
        "sfad": f"sfad:coverage={SFAD[DATASETS.index(name)][0]}",
        "nic": f"nic:every_layer={name in ('mnist', 'svhn')}",
    }

    def wanted(specs: dict[str, str]) -> list[str]:
        return [spec for detector, spec in specs.items() if detector in study.detectors]

    few = tuple(part[:_FEW_IMAGES] for part in victim.clean)
    found = [
        *fitted(victim, wanted(from_calibration_images)),
        *fitted(victim, wanted(from_a_few), few, " on a few", splits=Splits(range(50, len(few[1])), range(50))),
        *fitted_on_training_images(study, wanted(from_training_images)),
    ]
    return sorted(found, key=lambda fit: list(PUBLISHED).index(fit.name))


def fitted_on_training_images(study: Study, specs: list[str]) -> list[Fit]:
    x, y = (part[:_MOST_TRAINING_IMAGES] for part in study.victim.training)
    distinct = np.sort(np.unique(x.reshape(len(x), -1), axis=0, return_index=True)[1])
    return fitted(study.victim, specs, (x, y), " on training images", splits=Splits(distinct[100:], distinct[:100]))


def one_rule(study: Study, judge: Callable[[np.ndarray], Judged], seen: list[np.ndarray]) -> Judgement:
    clean, *attacked = map(judge, seen)
    return {row: (clean, each) for row, each in zip(study.sets, attacked, strict=True)}


def above(reference: np.ndarray, tails: Any, columns: Any = slice(None)) -> Callable[[np.ndarray], Judged]:
    """Flags an image if any column is in its upper tail, given in percent."""
    reference = reference[:, columns]
    tails = np.broadcast_to(tails, reference.shape[1])
    cuts = np.array([np.percentile(reference[:, at], 100 - tail, method="higher") for at, tail in enumerate(tails)])

    def judge(found: np.ndarray) -> Judged:
        excess = ((found[:, columns] - cuts) / (reference.std(axis=0) + 1e-12)).max(axis=1)
        return Judged(excess, excess > 0)

    return judge


def _trained_per_attack(study: Study, fit: Fit, seen: list[np.ndarray]) -> Judgement:
    noisy = noisy_copies(study.kept[:150], study.sets)
    seen_noisy = dict(zip(noisy, evidence(study.victim, [fit], list(noisy.values()))[fit.name], strict=True))
    attacked = {
        row: (each, found.exact.source) for (row, found), each in zip(study.sets.items(), seen[1:], strict=True)
    }
    return per_attack(seen[0], seen_noisy, attacked)


def _nss(study: Study, fit: Fit, seen: list[np.ndarray]) -> Judgement:
    hostile, sources, used = [], [], 0
    for size, share in zip(_NSS_SIZES, _NSS_SHARES[study.name == "mnist"], strict=True):
        spec = f"bim:eps={size}/256:step={max(0.01, size / 256 / 8):g}:steps=10"
        count = max(1, share * (study.most_images or _NSS_IMAGES) // 100)
        found = piece(study.victim, "white", spec, used, used := used + count)
        hostile.append(found["x"])
        sources.append(study.victim.kept[0][found["source"]])
    clean, attacked = evidence(study.victim, [fit], [np.concatenate(sources), np.concatenate(hostile)])[fit.name]
    scaler = MinMaxScaler((-1, 1)).fit(np.vstack([clean, attacked]))
    # The penalty is a sum over images, so fewer images need a larger C to give the same machine.
    svm = SVC(C=10 * _REVIEW_IMAGES / len(clean), kernel="sigmoid", gamma=0.01)
    svm.fit(scaler.transform(np.vstack([clean, attacked])), np.repeat([0, 1], len(clean)))

    def judge(found: np.ndarray) -> Judged:
        scores = svm.decision_function(scaler.transform(found)) if len(found) else np.zeros(0)
        return Judged(scores, scores > 0)

    return one_rule(study, judge, seen)


def _fs(study: Study, fit: Fit, seen: list[np.ndarray]) -> Judgement:
    clean, *attacked = (each.max(axis=1, keepdims=True) for each in seen)
    return one_rule(study, above(clean[1::2], 5), [clean[::2], *attacked])


def _magnet(study: Study, fit: Fit, seen: list[np.ndarray]) -> Judgement:
    columns, tail = _MAGNET[DATASETS.index(study.name)]
    (unseen,) = evidence(study.victim, [fit], [study.victim.clean[0][: 2 * len(study.clean)]])[fit.name]
    return one_rule(study, above(unseen, tail, columns), seen)


def _dnr(study: Study, fit: Fit, seen: list[np.ndarray]) -> Judgement:
    return one_rule(study, above(seen[0], 10), seen)


def sfad_rule(study: Study, clean: np.ndarray) -> Callable[[np.ndarray], Judged]:
    """Its evidence is minus four gates, then minus the combiner's margin for the model's class."""
    _, confidence, gate = SFAD[DATASETS.index(study.name)]
    by_percentile = above(clean, [gate] * 4 + [confidence])

    def judge(found: np.ndarray) -> Judged:
        judged = by_percentile(found)
        return Judged(judged.scores, judged.flagged | (found[:, -1] > 0))

    return judge


def _sfad(study: Study, fit: Fit, seen: list[np.ndarray]) -> Judgement:
    return one_rule(study, sfad_rule(study, seen[0]), seen)


def _nic(study: Study, fit: Fit, sets: list[np.ndarray]) -> Judgement:
    """As in the review, its false alarms are counted on training images."""
    training = study.victim.training[0][: min(len(study.clean), _MOST_TRAINING_IMAGES)]
    seen = verdicts(study.victim, [fit], [training, *sets[1:]])[fit.name]
    return one_rule(study, above(seen[0], 10, [0]), seen)


_RULES: dict[str, Callable[[Study, Fit, list[np.ndarray]], Judgement]] = {
    "kd_bu": _trained_per_attack,
    "lid": _trained_per_attack,
    "nss": _nss,
    "fs": _fs,
    "magnet": _magnet,
    "dnr": _dnr,
    "sfad": _sfad,
    "nic": _nic,
}
