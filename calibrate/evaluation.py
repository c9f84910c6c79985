"""`evaluate`: false alarms and detection, on inputs that calibration never saw."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from prometheus_client import CollectorRegistry
from scipy.stats import binomtest

from calibrate.attacks.adaptive import Adaptive, Insider
from calibrate.attacks.catalogue import attack_named
from calibrate.attacks.descent import Descent
from calibrate.attacks.runner import Perturb, at_most, run_attack, surrogate_target, transferred
from calibrate.attacks.target import Target
from calibrate.data.dataset import Dataset
from calibrate.data.sources import open_source
from calibrate.examples import attackable
from calibrate.progress import Progress
from calibrate.supplied import successful_rows
from guard.calibration import Calibration, as_calibration
from guard.decision import Decision
from guard.errors import DataError, OptionError
from guard.files import PathLike
from guard.parts.harmless import CHANGES
from guard.run import Subject
from guard.specs import split_specs
from guard.wrapper import Guard

_PICTURES = 8
_ADAPTIVE_ROWS = 64


@dataclass
class Outcome:
    """How the guard judged one set of inputs."""

    name: str
    tried: int = 0
    """For an attack, the inputs attacked. Only the successful ones are judged."""
    p_values: np.ndarray = field(default_factory=lambda: np.zeros(0))
    rejected: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    pictures: dict[bool, list[np.ndarray]] = field(default_factory=lambda: {True: [], False: []})
    """The first few images, by whether they were rejected."""

    def summary(self, clean: "Outcome | None" = None) -> dict[str, Any]:
        found = {"name": self.name, "tried": self.tried, **rate_of(self.rejected)}
        return {**found, "auroc": auroc(clean.p_values, self.p_values)} if clean else found


@dataclass
class Evaluation:
    fpr: float
    left_out: int
    """Rows that calibration saw."""
    clean: Outcome
    attacks: list[Outcome]
    harmless: list[Outcome]
    class_names: list[str] | None
    latency: list[dict[str, float]]

    def summary(self) -> dict[str, Any]:
        """Plain values, as `guard evaluate --json` prints them. Rates are shares, with 95% intervals."""
        return {
            "fpr": self.fpr,
            "left_out": self.left_out,
            "false_alarms": rate_of(self.clean.rejected),
            "by_class": rates_by_class(self.clean.rejected, self.clean.labels, self.class_names),
            "detection": [outcome.summary(self.clean) for outcome in self.attacks],
            "harmless": [outcome.summary() for outcome in self.harmless],
            "latency": self.latency,
        }


def evaluate(
    model: keras.Model,
    calibration: Calibration | PathLike,
    x: Any,
    y: Any = None,
    *,
    attacks: str | Iterable[str] | None = None,
    attacked: Any = None,
    surrogate: keras.Model | None = None,
    adaptive: bool = False,
    other: Calibration | PathLike | None = None,
    fpr: float | None = None,
    limit: int | None = 500,
    seed: int = 0,
    verbose: bool = True,
) -> Evaluation:
    """False alarms on all of x, and detection of each attack on `limit` of its rows.

    With neither `attacks` nor `attacked`, it runs FGSM, PGD and DeepFool at a strength that suits the model.
    With `surrogate`, each attack is also crafted on that model and transferred.
    `adaptive` adds an attacker who holds the calibration, and `other` one who holds that other calibration instead.
    """
    calibration, progress, rng = as_calibration(calibration), Progress(verbose), np.random.default_rng(seed)
    specs = split_specs(attacks or ())
    for spec in specs:
        attack_named(spec, calibration.inputs.field.kind)
    if (adaptive or other) and calibration.inputs.field.kind == "tokens":
        raise OptionError("The adaptive attack needs gradients, which token ids lack.")
    examiner = Examiner(model, calibration, progress, fpr=fpr)
    data, own = examiner.read(x, y), None if attacked is None else examiner.read(attacked)
    rows = np.flatnonzero(~np.isin(data.hashes(), calibration.seen))
    if not len(rows):
        raise DataError("Calibration saw every one of these inputs, so they would flatter it. Evaluate on other data.")
    chosen = at_most(rows, limit, rng)
    stand_in = None if surrogate is None else surrogate_target(surrogate, examiner.target.subject, data)
    clean = examiner.judge("clean", (data.valid(chunk) for chunk in progress.over(data.chunks(rows), "Clean inputs")))
    if attacks is None and own is None:
        specs = default_attacks(examiner.target, data, chosen)
    outcomes = [examiner.attack(data, chosen, spec, rng) for spec in specs]
    if stand_in:
        outcomes += [
            examiner.attack(data, chosen, f"{spec}, transferred", rng, transferred(attack_named(spec), stand_in))
            for spec in specs
        ]
    insiders = {"has this calibration": calibration if adaptive else None, "has another calibration": other}
    for name, held in insiders.items():
        if held is not None:
            outcomes.append(
                examiner.adaptive(data, at_most(chosen, _ADAPTIVE_ROWS, rng), name, as_calibration(held), rng)
            )
    if own is not None:
        fresh = ~np.isin(own.hashes(), calibration.seen)
        fooling = successful_rows(examiner.target.subject, own)
        outcomes.append(examiner.supplied(own, fooling[fresh[fooling]], tried=int(fresh.sum())))
    images = calibration.inputs.field.kind == "image"
    harmless = [examiner.harmless(data, chosen, name, rng) for name in CHANGES] if images else []
    return Evaluation(
        examiner.guard.fpr,
        len(data) - len(rows),
        clean,
        outcomes,
        harmless,
        calibration.class_names,
        calibration.report.get("latency", []),
    )


class Examiner:
    """Puts inputs through a real `Guard`, whose counts go to no shared registry."""

    def __init__(
        self,
        model: keras.Model,
        calibration: Calibration,
        progress: Progress,
        target: Target | None = None,
        fpr: float | None = None,
    ) -> None:
        self.guard = Guard(model, calibration, fpr=fpr, mode="monitor", registry=CollectorRegistry())
        self.target = target or Target(Subject(model, calibration.inputs, calibration.anatomy))
        self._calibration, self._progress = calibration, progress

    def read(self, x: Any, y: Any = None) -> Dataset:
        known = self._calibration
        return Dataset.read(
            open_source(x, y), known.inputs, self._progress, known.anatomy.labelled_classes, known.class_names
        )

    def judge(self, name: str, batches: Iterable[list[np.ndarray]]) -> Outcome:
        outcome, inputs = Outcome(name), self._calibration.inputs
        columns = [[outcome.p_values, outcome.rejected, outcome.labels]]
        for batch in batches:
            verdict = self.guard.check(inputs.pack(batch))
            columns.append([verdict.p_value, verdict.rejected, verdict.labels])
            for rejected, kept in outcome.pictures.items() if inputs.field.kind == "image" else ():
                kept += list(
                    inputs.field.to_levels(batch[inputs.primary][verdict.rejected == rejected][: _PICTURES - len(kept)])
                )
        outcome.p_values, outcome.rejected, outcome.labels = map(np.concatenate, zip(*columns, strict=True))
        outcome.tried = len(outcome.rejected)
        return outcome

    def attack(
        self, data: Dataset, rows: np.ndarray, spec: str, rng: np.random.Generator, perturb: Perturb | None = None
    ) -> Outcome:
        tried = []

        def successes() -> Iterable[list[np.ndarray]]:
            for piece in run_attack(self.target, data, rows, spec, rng, self._progress, perturb):
                tried.append(piece.tried)
                yield piece.x

        outcome = self.judge(spec, successes())
        outcome.tried = sum(tried)
        return outcome

    def adaptive(
        self, data: Dataset, rows: np.ndarray, name: str, held: Calibration, rng: np.random.Generator
    ) -> Outcome:
        levels = suitable_levels(self.target, data, rows)
        perturb = Adaptive(Insider(held.scorer(self.guard.model), held.decision), levels / 255)
        return self.attack(data, rows, f"adaptive at {levels}/255, {name}", rng, perturb)

    def supplied(self, data: Dataset, rows: np.ndarray, tried: int | None = None) -> Outcome:
        outcome = self.judge("supplied", map(data.valid, data.chunks(rows)))
        outcome.tried = tried or outcome.tried
        return outcome

    def harmless(self, data: Dataset, rows: np.ndarray, name: str, rng: np.random.Generator) -> Outcome:
        """One change at full strength, on the inputs that the model still gets right."""

        def changed(chunk: np.ndarray) -> list[np.ndarray]:
            origins, _ = attackable(self.target, data, chunk)
            unit = np.array([CHANGES[name](image, 1.0, rng) for image in origins.unit]).reshape(origins.unit.shape)
            delivered = self.target.delivered(origins, unit)
            right = ~self.target.fooled(origins, delivered)
            return [part[right] for part in delivered]

        return self.judge(name, map(changed, self._progress.over(data.chunks(rows), f"Harmless {name}")))


def suitable_levels(target: Target, data: Dataset, rows: np.ndarray) -> int:
    """A strength in 255ths: 8, doubled until PGD fools the model half of the time."""
    origins, _ = attackable(target, data, rows[:32])
    if not len(origins):
        return 8
    for levels in (8, 16, 32, 64):
        unit = Descent(np.inf, levels / 255, levels / 255 / 3).end(target, origins, 5)
        if 2 * target.fooled(origins, target.delivered(origins, unit)).sum() >= len(origins):
            return levels
    return 128


def default_attacks(target: Target, data: Dataset, rows: np.ndarray) -> list[str]:
    if target.field.kind == "tokens":
        return ["substitute"]
    eps = f"eps={suitable_levels(target, data, rows)}/255"
    return [f"fgsm:{eps}", f"pgd:{eps}:steps=10", "deepfool:candidates=3:steps=12"]


def rate_of(rejected: np.ndarray) -> dict[str, Any]:
    """With the exact 95% interval. With no inputs there is no rate."""
    count, hits = len(rejected), int(rejected.sum())
    low, high = map(float, binomtest(hits, count).proportion_ci()) if count else (None, None)
    return {"count": count, "rejected": hits, "rate": hits / count if count else None, "low": low, "high": high}


def false_alarm_report(
    decision: Decision, fpr: float, scores: np.ndarray, labels: np.ndarray, names: list[str] | None
) -> dict[str, Any]:
    """What to expect on clean traffic, from the threshold inputs' scores and predicted classes."""
    low, high = decision.interval(fpr)
    flagged = decision.p_values(decision.suspicion(scores, labels)) <= fpr
    return {
        "false_alarms": {"budget": float(fpr), "low": low, "high": high},
        "by_class": rates_by_class(flagged, labels, names),
    }


def rates_by_class(rejected: np.ndarray, labels: np.ndarray, names: list[str] | None) -> list[dict[str, Any]]:
    """By predicted class, the only kind that production knows."""
    counts, hits = np.bincount(labels), np.bincount(labels, rejected)
    return [
        {"name": names[at] if names else str(at), "count": int(counts[at]), "rate": float(hits[at] / counts[at])}
        for at in np.flatnonzero(counts)
    ]


def auroc(clean: np.ndarray, attacked: np.ndarray) -> float | None:
    """From p-values, so lower is more suspicious."""
    from sklearn.metrics import roc_auc_score

    if not len(clean) or not len(attacked):
        return None
    return float(roc_auc_score(np.arange(len(clean) + len(attacked)) >= len(clean), -np.concatenate([clean, attacked])))
