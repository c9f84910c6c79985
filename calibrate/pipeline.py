"""`calibrate`: from a model and clean data to a calibration."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from calibrate.attacks.target import Target
from calibrate.data.dataset import Dataset
from calibrate.evaluation import Examiner, default_attacks, false_alarm_report
from calibrate.fitting import Fit, Fitting
from calibrate.intake import take_in
from calibrate.latency import measure_cost
from calibrate.progress import Progress
from calibrate.splits import Rows, Splits, divide
from calibrate.supplied import Supplied, divide_supplied
from guard.calibration import Calibration, SavedDetector
from guard.decision import check_budget
from guard.detectors.base import Detector
from guard.detectors.registry import available, choose
from guard.errors import OptionError
from guard.fingerprint import Fingerprint
from guard.run import Subject

_SLOW_ATTACK_ROWS, _SLOW_ATTACK_VALUES = 80, 2**20


def calibrate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    detectors: str | Detector | Iterable[str | Detector] | None = None,
    fpr: float = 0.01,
    attacked: Any = None,
    layers: str | Sequence[str] | None = None,
    pixels: str | None = None,
    seed: int = 0,
    splits: Splits | None = None,
    output: str | None = None,
    report: bool = True,
    verbose: bool = True,
) -> Calibration:
    """Fit detectors to a model. The model is left as it was.

    Args:
        x: Clean inputs that the model never trained on: arrays, a data frame, a stream of batches, or a path.
        y: Their labels, if known: numbers, names or one-hot rows.
        detectors: Names with options (`"fs,lid:k=20"`) or instances. The default is `fusion`.
        fpr: The share of clean inputs that all detectors together may reject.
        attacked: Attacked inputs of your own, in any form that `x` takes. They add to the built-in attacks.
        layers: The layers that detectors read. By default, the end of each block.
        pixels: The scale that the model takes, where neither it nor the data settles that.
        splits: Your own division of the rows, in place of a random one.
        output: Which output is the classification, where the model has several.
        report: Whether to measure detection on held-out inputs, and latency.
    """
    job = _Job.run(model, x, y, detectors, fpr, attacked, layers, pixels, seed, splits, output, Progress(verbose))
    calibration = job.calibration(job.fit)
    if not report:
        return calibration
    examiner = Examiner(model, calibration, job.progress, job.target)
    found = _expectations(examiner, job.data, job.rows, job.supplied, job.rng, job.progress)
    return replace(calibration, report={**calibration.report, **found, "seconds": dict(job.progress.seconds)})


def calibrate_each(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    detectors: str | Iterable[str | Detector],
    fpr: float = 0.01,
    attacked: Any = None,
    layers: str | Sequence[str] | None = None,
    pixels: str | None = None,
    seed: int = 0,
    splits: Splits | None = None,
    output: str | None = None,
    verbose: bool = True,
) -> dict[str, Calibration]:
    """To compare detectors: for each, what `calibrate(report=False)` gives for it alone. They share the work."""
    job = _Job.run(model, x, y, detectors, fpr, attacked, layers, pixels, seed, splits, output, Progress(verbose))
    return {entry.detector.name: job.calibration(job.fit.only(at)) for at, entry in enumerate(job.fit.detectors)}


@dataclass(frozen=True)
class _Job:
    """Fitted detectors, with all that went into them."""

    fit: Fit
    fpr: float
    target: Target
    fingerprint: Fingerprint
    data: Dataset
    seen: np.ndarray
    rows: Rows
    supplied: Supplied | None
    notes: list[str]
    rng: np.random.Generator
    progress: Progress

    @classmethod
    def run(
        cls,
        model: keras.Model,
        x: Any,
        y: Any,
        detectors: Any,
        fpr: float,
        attacked: Any,
        layers: str | Sequence[str] | None,
        pixels: str | None,
        seed: int,
        splits: Splits | None,
        output: str | None,
        progress: Progress,
    ) -> "_Job":
        check_budget(fpr)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise OptionError(f"seed must be a whole number, 0 or more. Received: {seed!r}.")
        chosen = choose(detectors)
        layers = [name.strip() for name in layers.split(",")] if isinstance(layers, str) else layers
        with progress.stage("reading"):
            subject, data, notes = take_in(model, x, y, progress, pixels=pixels, layers=layers, output=output)
            _require_suitable(chosen, subject)
            hashes = data.hashes()
            seen = np.unique(hashes)
            # With the data in the seed, a run repeats, but the seed alone reveals none of its random choices.
            rng = np.random.default_rng([seed, *hashlib.sha256(seen.tobytes()).digest()])
            rows = divide(hashes, fpr, splits, rng)
            supplied = None if attacked is None else divide_supplied(attacked, subject, data, rows, rng, progress)
            fingerprint, target = Fingerprint.of(model, subject.inputs), Target(subject)
        fit = Fitting(target, data, rows, rng, progress).fit(chosen, supplied)
        notes += _data_notes(data, len(seen), fit.threshold.labels, rows, subject.anatomy.classes)
        return cls(fit, float(fpr), target, fingerprint, data, seen, rows, supplied, notes, rng, progress)

    def calibration(self, fit: Fit) -> Calibration:
        subject, names = self.target.subject, self.data.class_names
        decision = fit.decision(subject.anatomy.classes)
        saved = [SavedDetector.of(*entry) for entry in fit.detectors]
        notes = [f"{entry.name}: {note}" for entry in saved for note in entry.state.get("notes", ())]
        findings = {
            "rows": {name: len(part) for name, part in vars(self.rows).items()},
            **false_alarm_report(decision, self.fpr, fit.threshold.scores, fit.threshold.labels, names),
            "notes": self.notes + notes,
            "seconds": dict(self.progress.seconds),
        }
        return Calibration(
            self.fpr, subject.inputs, subject.anatomy, self.fingerprint, saved, decision, self.seen, names, findings
        )


def _require_suitable(detectors: list[Detector], subject: Subject) -> None:
    for detector in detectors:
        if reason := detector.refusal(subject):
            others = [name for name, kind in available().items() if _suits_by_default(kind, subject)]
            raise OptionError(
                f"The detector {detector.name!r} cannot work here: {reason}. These can: {', '.join(others)}."
            )


def _suits_by_default(kind: type[Detector], subject: Subject) -> bool:
    try:
        return kind().refusal(subject) is None
    except TypeError:  # A user's detector with required arguments.
        return False


def _data_notes(data: Dataset, distinct: int, predicted: np.ndarray, rows: Rows, classes: int) -> list[str]:
    notes = [f"Left out {len(data) - distinct:,} duplicate inputs."] if distinct < len(data) else []
    absent = np.setdiff1d(np.arange(classes), predicted if data.labels is None else data.labels)
    if len(absent):
        names = [data.class_names[label] if data.class_names else str(label) for label in absent[:8]]
        notes.append(
            f"{len(absent)} of {classes} classes are absent or very rare in the data ({', '.join(names)}). If they "
            "occur in production, expect more false alarms than the budget."
        )
    if data.labels is not None and len(predicted) >= 300 and (predicted == data.labels[rows.threshold]).mean() > 0.997:
        notes.append(
            "The model makes almost no mistakes on this data. If it was trained on it, new inputs will be rejected "
            "more often than the budget: calibrate on data that it never saw."
        )
    return notes


def _expectations(
    examiner: Examiner,
    data: Dataset,
    rows: Rows,
    supplied: Supplied | None,
    rng: np.random.Generator,
    progress: Progress,
) -> dict[str, Any]:
    # On a large image, DeepFool takes longest and its tiny change seldom survives rounding.
    detection, slow_rows = [], int(np.clip(_SLOW_ATTACK_VALUES // data.row_size, 8, _SLOW_ATTACK_ROWS))
    with progress.stage("held-out attacks"):
        for spec in default_attacks(examiner.target, data, rows.held) if len(rows.report) else ():
            slow = spec.startswith("deepfool")
            detection.append(examiner.attack(data, rows.report[: slow_rows if slow else None], spec, rng))
        if supplied and len(supplied.report):
            detection.append(examiner.supplied(supplied.data, supplied.report))
    with progress.stage("timing"):
        sample = data.valid(np.resize(rng.permutation(rows.threshold), 192))
        latency = [
            measure_cost(examiner.guard, data.inputs.pack([part[:count] for part in sample]), size)
            for size, count in ((1, 96), (64, 192))
        ]
    return {"detection": [outcome.summary() for outcome in detection], "latency": latency}
