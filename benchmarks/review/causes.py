"""Experiments on why some `paper` averages fall short of the published ones. Each changes one thing."""

import numpy as np

from benchmarks.review import density, paper
from benchmarks.review.cells import AVERAGE, Judged, cell, record_cells
from benchmarks.review.crafting import piece
from benchmarks.review.fits import evidence, fitted, verdicts
from benchmarks.review.paper import Judgement, above, one_rule
from benchmarks.review.rows import DATASETS
from benchmarks.review.study import PUBLISHED, Study
from benchmarks.review.tables import published

_UNSURE = -2.2  # A confidence of 0.9, as log-odds of doubt.


def run(study: Study) -> None:
    printed = published("tables").query("dataset == @study.name and threat != 'gray'")
    alarms = printed.drop_duplicates(["detector", "attack"]).set_index(["detector", "attack"])["fpr"]
    victim, sets, judgements = study.victim, paper.images_of(study), paper.judgements(study)
    doubt = verdicts(victim, fitted(victim, ["softmax"]), sets)["softmax"]
    trials: dict[str, Judgement] = {}
    for name, judgement in judgements.items():
        if name in ("kd_bu", "lid", "nss", "magnet", "fs"):
            trials[f"{PUBLISHED[name]}, at the published false alarms"] = {
                row: _cut_at(*pair, alarms[PUBLISHED[name], row.name]) for row, pair in judgement.items()
            }
    if "fs" in judgements and study.name in ("cifar10", "tiny-imagenet"):
        trials["FS, also with a milder HCA"] = _with_milder_hca(study, trials["FS, at the published false alarms"])
    if "kd_bu" in judgements and study.name == "tiny-imagenet":
        for title, flawed in {"a bank of training images": False, "also with batch statistics": True}.items():
            trials[f"KD+BU, {title}"] = density.black_box_judgement(study, batch_statistics=flawed)
    if "sfad" in judgements:
        unsure = [each[:, 0] > _UNSURE for each in doubt[1:]]
        trials["SFAD, on attacks that leave doubt"] = _among(judgements["sfad"], unsure)
    seen = evidence(victim, [fit for fit in paper.paper_fits(study) if fit.name in ("fs", "magnet", "sfad")], sets)
    if "fs" in seen:
        rest = [np.delete(each, 1, axis=1).max(axis=1, keepdims=True) for each in seen["fs"]]
        trials["FS, without the median"] = one_rule(study, above(rest[0], alarms["FS", AVERAGE]), rest)
    if "magnet" in seen:
        tail = alarms["MagNet", AVERAGE] / seen["magnet"][0].shape[1]
        trials["MagNet, by all its scores"] = one_rule(study, above(seen["magnet"][0], tail), seen["magnet"])
    if "sfad" in seen:
        tail = alarms["SFAD", AVERAGE]
        trials["SFAD, gates alone"] = one_rule(study, above(seen["sfad"][0], tail / 4, [0, 1, 2, 3]), seen["sfad"])
        trials["SFAD, confidence alone"] = one_rule(study, above(seen["sfad"][0], tail, [4]), seen["sfad"])
        trials["SFAD, the victim's confidence"] = one_rule(study, above(doubt[0], tail, [0]), doubt)
    if "sfad" in seen and study.name in ("mnist", "svhn"):
        spec = f"sfad:coverage={paper.SFAD[DATASETS.index(study.name)][0]}:steps=1500:noise=1"
        longer = evidence(victim, paper.fitted_on_training_images(study, [spec]), sets)["sfad"]
        trials["SFAD, trained longer and noisier"] = one_rule(study, paper.sfad_rule(study, longer[0]), longer)
    cells = [cell(row, name, *pair) for name, found in trials.items() for row, pair in found.items()]
    if cells:
        record_cells(study, "paper", cells, file="causes")


def _with_milder_hca(study: Study, judgement: Judgement) -> Judgement:
    """The review's HCA failed on up to half of the images, and ours on none. This one stops at a lead of 5."""
    (fit,) = (fit for fit in paper.paper_fits(study) if fit.name == "fs")
    milder = dict(judgement)
    for row in (row for row in judgement if row.family == "CW-HCA"):
        spec = f"cw_linf:{row.spec.split(':')[1]}:confidence=5:steps=20"
        x = piece(study.victim, row.threat, spec, 0, row.images)["x"]
        kept, attacked = (each.max(axis=1) for each in evidence(study.victim, [fit], [study.kept, x])["fs"])
        clean = Judged(kept[::2], judgement[row][0].flagged)  # The half on which false alarms are counted.
        milder[row] = clean, Judged(attacked, attacked > clean.scores[~clean.flagged].max())
    return milder


def _among(judgement: Judgement, chosen: list[np.ndarray]) -> Judgement:
    return {
        row: (clean, Judged(attacked.scores[some], attacked.flagged[some]))
        for (row, (clean, attacked)), some in zip(judgement.items(), chosen, strict=True)
    }


def _cut_at(clean: Judged, attacked: Judged, percent: float) -> tuple[Judged, Judged]:
    cut = np.percentile(clean.scores, 100 - percent, method="higher")
    return Judged(clean.scores, clean.scores > cut), Judged(attacked.scores, attacked.scores > cut)
