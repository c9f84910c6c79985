"""The compiled graph: the model, with every detector as a branch beside it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from guard.backend import Pure, Tensor, to_tensors
from guard.detectors.base import Cascade, Detector, State
from guard.racing import Raced
from guard.run import Run, Subject, top_class


class Fitted(NamedTuple):
    detector: Detector
    state: State


class Scored(NamedTuple):
    outputs: Any
    labels: np.ndarray
    scores: np.ndarray
    """One column for each detector."""


class Branches:
    """Compiles functions of the one forward pass that all detectors share."""

    def __init__(self, subject: Subject, fitted: Sequence[Fitted]) -> None:
        self.subject, self.fitted = subject, list(fitted)
        self.on_host = [entry for entry in fitted if entry.detector.precomputes(entry.state)]
        self._layers = sorted({name for _, state in fitted for name in state.get("layers", ())})

    def arguments(self, batch: list[np.ndarray]) -> list[np.ndarray]:
        """The batch, followed by what detectors must compute outside the graph."""
        if not self.on_host:
            return batch
        spec = self.subject.inputs
        unit = np.nan_to_num(spec.field.to_unit(batch[spec.primary]))
        return [*batch, *(detector.precompute(state, unit) for detector, state in self.on_host)]

    def run(self, weights: list[Tensor], arguments: list[Tensor]) -> Run:
        count = len(self.subject.inputs.fields)
        run = self.subject.run(weights, arguments[:count], self._layers)
        run.precomputed = {entry.detector.name: x for entry, x in zip(self.on_host, arguments[count:], strict=True)}
        return run

    def map(self, branch: Callable[[Detector, State, Run], Any]) -> Callable[[list[np.ndarray]], list[Any]]:
        """A call from a batch to the model's answers, and `branch`'s result for each detector."""

        def function(weights: list[Tensor], arguments: list[Tensor]) -> list[Any]:
            run = self.run(weights, arguments)
            return [
                top_class(run.logits),
                [branch(detector, to_tensors(state), run) for detector, state in self.fitted],
            ]

        compiled = self.subject.compile(function)
        return lambda batch: compiled(self.arguments(batch))


class Scorer(Branches):
    """From a batch to the model's outputs and each detector's score."""

    def __init__(self, subject: Subject, fitted: Sequence[Fitted], *, xla: bool = False) -> None:
        super().__init__(subject, fitted)
        self._cascades = {
            column: (detector, state)
            for column, (detector, state) in enumerate(fitted)
            if isinstance(detector, Cascade) and detector.looks_again(state)
        }
        self.first = self._compiled(self._first_look, xla)
        self.evidence = self.map(lambda detector, state, run: detector.evidence(state, run))
        self._second = {column: self._compiled(self._second_look(column), xla) for column in self._cascades}

    def __call__(self, batch: list[np.ndarray], *, exercise_all: bool = False) -> Scored:
        """`exercise_all` sends every row through the second looks, which changes no score. It serves warm-up."""
        outputs, logits, scores, evidence = self.first(self.arguments(batch))
        for (column, second), seen in zip(self._second.items(), evidence, strict=True):
            rows = np.flatnonzero((scores[:, column] > 0) | exercise_all)
            if len(rows):
                scores[rows, column] = second([part[rows] for part in (*batch, logits, seen, scores[:, column])])
        return Scored(outputs, logits.argmax(axis=1), scores)

    def race(self, sample: list[np.ndarray], largest: int) -> None:
        """Find the batch sizes, up to `largest`, at which XLA is quicker."""
        arguments = self.arguments(sample)
        if not self.first.race(arguments, largest):
            return
        _, logits, scores, evidence = self.first(arguments)
        for (column, second), seen in zip(self._second.items(), evidence, strict=True):
            second.race([*sample, logits, seen, scores[:, column]], max(1, largest // 4))  # It sees few of the rows.

    def in_one_graph(
        self, weights: list[Tensor], arguments: list[Tensor], *, skip_unsuspicious: bool = False
    ) -> tuple[Any, Tensor, Tensor]:
        """Outputs, logits and the same scores, with no step on the host.

        Every row gets the second look unless `skip_unsuspicious`, which needs a backend with dynamic shapes.
        """
        outputs, logits, scores, evidence = self._first_look(weights, arguments)
        inputs = arguments[: len(self.subject.inputs.fields)]
        columns = [scores[:, column] for column in range(len(self.fitted))]
        for column, seen in zip(self._cascades, evidence, strict=True):
            look, known = partial(self._second_look(column), weights), [*inputs, logits, seen, columns[column]]
            columns[column] = _where_due(look, known) if skip_unsuspicious else look(known)
        return outputs, logits, ops.stack(columns, axis=1)

    def _compiled(self, function: Pure, xla: bool) -> Raced:
        return Raced(self.subject.compile(function, xla=xla), self.subject.compile(function, xla=True))

    def _first_look(self, weights: list[Tensor], arguments: list[Tensor]) -> tuple[Any, Tensor, Tensor, list[Tensor]]:
        run = self.run(weights, arguments)
        evidence, scores = [], []
        for detector, plain in self.fitted:
            state = to_tensors(plain)
            evidence.append(detector.evidence(state, run))
            scores.append(detector.score(state, evidence[-1]))
        return run.outputs, run.logits, ops.stack(scores, axis=1), [evidence[column] for column in self._cascades]

    def _second_look(self, column: int) -> Callable[[list[Tensor], list[Tensor]], Tensor]:
        detector, plain = self._cascades[column]

        def function(weights: list[Tensor], arguments: list[Tensor]) -> Tensor:
            *inputs, logits, evidence, first_score = arguments
            state = to_tensors(plain)
            more = detector.second_evidence(state, Run(self.subject, weights, inputs, logits))
            return detector.second_score(state, ops.concatenate([evidence, more], axis=1), first_score)

        return function


def _where_due(look: Callable[[list[Tensor]], Tensor], known: list[Tensor]) -> Tensor:
    first_score = known[-1]
    due = first_score > 0

    def looked() -> Tensor:
        found = look([ops.take(part, ops.nonzero(due)[0], axis=0) for part in known])
        return ops.where(due, ops.take(found, ops.maximum(ops.cumsum(ops.cast(due, "int32")) - 1, 0)), first_score)

    return ops.cond(ops.any(due), looked, lambda: first_score)
