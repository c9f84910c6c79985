"""Fit detectors. All of them share each sweep of the model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from keras import ops, tree

from calibrate.attacks.target import Target
from calibrate.data.dataset import Dataset
from calibrate.examples import Examples, Workshop
from calibrate.progress import Progress
from calibrate.splits import Rows
from calibrate.supplied import Supplied
from guard.backend import Tensor, concatenate, to_numpy, to_tensors
from guard.decision import Decision
from guard.detectors.base import Cascade, Detector, Reference, State
from guard.errors import DataError, ModelError
from guard.parts.heads import CLEAN, HARMLESS, Lessons
from guard.run import Run
from guard.scorer import Branches, Fitted, Scorer

_MOST_SAMPLE_VALUES = 2**25
_FEWEST_ATTACKS = 20
_SCORED_AT_ONCE = 512


class Scores(NamedTuple):
    """Of clean inputs: the model's answers, and a column for each detector."""

    labels: np.ndarray
    scores: np.ndarray


class Fit(NamedTuple):
    detectors: list[Fitted]
    held: Scores
    training: Scores
    threshold: Scores

    def only(self, column: int) -> "Fit":
        parts = (self.held, self.training, self.threshold)
        return Fit([self.detectors[column]], *(Scores(labels, scores[:, [column]]) for labels, scores in parts))

    def decision(self, classes: int) -> Decision:
        # Allowances need many rows of a rare class, so the training rows count there too.
        labels, scores = concatenate([list(self.held), list(self.training)])
        decision = Decision.fit(self.held.scores, scores, labels, classes)
        return decision.with_threshold(self.threshold.scores, self.threshold.labels)


class Fitting:
    def __init__(self, target: Target, data: Dataset, rows: Rows, rng: np.random.Generator, progress: Progress) -> None:
        self._subject, self._data, self._rows, self._progress = target.subject, data, rows, progress
        attack_rng, self._rng = rng.spawn(2)
        self._workshop = Workshop(target, data, rows.reference, attack_rng, progress)
        self._secret = int(self._rng.integers(2**63))

    def fit(self, detectors: list[Detector], supplied: Supplied | None) -> Fit:
        fitted, rows, stage = self._fit_evidence(detectors), self._rows, self._progress.stage
        read = Branches(self._subject, fitted).map(_all_evidence)
        with stage("training sweep"):
            training = self._sweep(read, rows.training, "Reading training inputs")
            held = self._sweep(read, rows.held, "Reading held inputs")
        fitted = self._fit_heads(fitted, training[1], held[1], supplied)
        with stage("threshold"):
            scorer = Scorer(self._subject, fitted)
            threshold = self._sweep(lambda batch: list(scorer(batch)[1:]), rows.threshold, "Scoring clean inputs")
            fit = Fit(fitted, _scored(fitted, *held), _scored(fitted, *training), Scores(*threshold))
        _require_finite(fitted, np.concatenate([fit.held.scores, fit.training.scores, fit.threshold.scores]).T)
        return fit

    def _rng_for(self, detector: Detector, purpose: int) -> np.random.Generator:
        """Its own stream, so that a detector fits the same alone and in company."""
        return np.random.default_rng([self._secret, purpose, *detector.name.encode()])

    def _sweep(self, function: Callable[[list[np.ndarray]], Any], rows: np.ndarray, title: str) -> Any:
        chunks = self._progress.over(self._data.chunks(rows), title)
        return concatenate([function(self._data.valid(chunk)) for chunk in chunks])

    def _fit_evidence(self, detectors: list[Detector]) -> list[Fitted]:
        data, rows, stage = self._data, self._rows.reference, self._progress.stage
        with stage("reference sweep"):
            sample = data.valid(rows[: max(64, _MOST_SAMPLE_VALUES // data.row_size)])
            if data.labels is None:
                labels = self._sweep(self._subject.logits, rows, "Predicting labels").argmax(axis=1)
            else:
                labels = data.labels[rows]
        shared = Reference(self._subject, sample, labels, self._rng, lambda: self._workshop.pilot)
        references = [replace(shared, rng=self._rng_for(detector, 0)) for detector in detectors]
        prepared = []
        for detector, reference in self._progress.over(list(zip(detectors, references, strict=True)), "Preparing"):
            with stage(f"fit {detector.name}"):
                prepared.append(Fitted(detector, detector.prepare(reference)))
        with stage("reference sweep"):
            collected = self._collect(prepared)
        fitted = []
        for (detector, state), reference in self._progress.over(
            list(zip(prepared, references, strict=True)), "Fitting"
        ):
            with stage(f"fit {detector.name}"):
                fitted.append(Fitted(detector, detector.fit(state, collected.pop(0), reference)))
        return fitted

    def _collect(self, prepared: list[Fitted]) -> list[dict[str, np.ndarray]]:
        collectors = [entry for entry in prepared if type(entry.detector).collect is not Detector.collect]
        if not collectors:
            return [{} for _ in prepared]
        collect = Branches(self._subject, collectors).map(lambda detector, state, run: detector.collect(state, run))
        kept: dict[str, list[Any]] = {detector.name: [] for detector, _ in collectors}
        done = 0
        for chunk in self._progress.over(self._data.chunks(self._rows.reference), "Reading reference inputs"):
            for (detector, _), found in zip(collectors, collect(self._data.valid(chunk))[1], strict=True):
                if (room := (detector.most_rows or len(self._rows.reference)) - done) > 0:
                    kept[detector.name].append({name: part[:room] for name, part in found.items()})
            done += len(chunk)
        return [concatenate(kept.pop(detector.name, [{}])) for detector, _ in prepared]

    def _fit_heads(
        self, fitted: list[Fitted], clean: list[Any], held: list[Any], supplied: Supplied | None
    ) -> list[Fitted]:
        stage, supervised = self._progress.stage, [entry for entry in fitted if entry.detector.head.supervised]
        kinds, changed = self._example_evidence(supervised, supplied) if supervised else (np.array([], str), [])
        result = []
        for entry, own, own_held in zip(fitted, clean, held, strict=True):
            detector, state = entry
            own_kinds = np.full(len(self._rows.training), CLEAN)
            if detector.head.supervised:
                own, own_kinds = concatenate([own, changed.pop(0)]), np.concatenate([own_kinds, kinds])
            _require_finite([entry] * len(own), own)
            with stage(f"fit {detector.name}"):
                lessons = Lessons(own[0], own_kinds, own_held[0], self._rng_for(detector, 1), *own[1:])
                result.append(Fitted(detector, detector.fit_head(state, lessons)))
        return result

    def _example_evidence(self, fitted: list[Fitted], supplied: Supplied | None) -> tuple[np.ndarray, list[Any]]:
        evidence_of = Branches(self._subject, fitted).map(_all_evidence)
        examples: Iterable[Examples] = self._workshop.examples(self._rows.training)
        if supplied:
            own = (Examples(supplied.data.valid(rows), "supplied") for rows in supplied.data.chunks(supplied.training))
            examples = chain(examples, own)
        kinds, found = [], []
        for example in self._timed(iter(examples), "training attacks"):
            with self._progress.stage("training sweep"):
                kinds += [example.kind] * len(example.batch[0])
                found.append(evidence_of(example.batch)[1])
        if (attacks := len(kinds) - kinds.count(HARMLESS)) < _FEWEST_ATTACKS:
            raise DataError(
                f"Only {attacks} training attacks changed the model's answer: too few to learn from. Check that the "
                "model is trained and gets the inputs that it expects, supply attacks with --attacked, or choose a "
                "detector that needs none, such as mahalanobis."
            )
        return np.array(kinds), concatenate(found)

    def _timed(self, examples: Iterator[Examples], stage: str) -> Iterator[Examples]:
        while True:
            with self._progress.stage(stage):
                example = next(examples, None)
            if example is None:
                return
            if len(example.batch[0]):
                yield example


def _all_evidence(detector: Detector, state: State, run: Run) -> list[Any]:
    twice = isinstance(detector, Cascade) and detector.looks_again(state)
    return [detector.evidence(state, run), *([detector.second_evidence(state, run)] if twice else [])]  # type: ignore[attr-defined]


def _scored(fitted: list[Fitted], labels: np.ndarray, evidence: list[list[np.ndarray]]) -> Scores:
    """From evidence already read, which saves running the model and its reruns again."""

    def score(detector: Any, state: State, first: Tensor, *second: Tensor) -> Tensor:
        found = detector.score(state, first)
        return detector.second_score(state, ops.concatenate([first, *second], axis=1), found) if second else found

    columns = []
    for (detector, plain), looks in zip(fitted, evidence, strict=True):
        state, starts = to_tensors(plain), range(0, len(labels), _SCORED_AT_ONCE)
        batches = (to_tensors([look[at : at + _SCORED_AT_ONCE] for look in looks]) for at in starts)
        columns.append(np.concatenate([to_numpy(score(detector, state, *batch)) for batch in batches]))
    return Scores(labels, np.stack(columns, axis=1))


def _require_finite(fitted: list[Fitted], results: Any) -> None:
    for (detector, _), result in zip(fitted, results, strict=True):
        if not all(np.isfinite(part).all() for part in tree.flatten(result)):
            raise ModelError(f"The detector {detector.name!r} gave NaN or infinity on this model. Choose another.")
