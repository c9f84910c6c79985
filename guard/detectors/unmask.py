"""UnMask (Freitas, Chen, Wang and Chau, IEEE Big Data 2020)."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import variant
from guard.errors import ModelError, OptionError, unknown
from guard.run import Run


@dataclass(frozen=True)
class UnMask(Detector):
    """One minus the Jaccard overlap of the parts found in an image and those that its predicted class should have.

    It has no name of its own, since it needs your extractor: make one with `UnMask.using`.
    """

    needs_images = True
    needs = "clean images, a part extractor and each class's parts"
    cost = "one pass of the extractor, outside the graph"
    extract: ClassVar[Callable[[np.ndarray], np.ndarray]]
    parts: ClassVar[Sequence[str]]
    table: ClassVar[Mapping[int, Collection[str]]]

    @classmethod
    def using(
        cls,
        extract: Callable[[np.ndarray], np.ndarray],
        parts: Sequence[str],
        table: Mapping[int, Collection[str]],
        name: str = "unmask",
    ) -> Detector:
        """`extract` takes RGB images from 0 to 1, and gives the chance of each of `parts`. `table` goes by class."""
        for part in sorted({part for listed in table.values() for part in listed} - set(parts)):
            raise unknown("part", part, parts)
        return variant(cls, name, extract=staticmethod(extract), parts=list(parts), table=dict(table))

    def prepare(self, reference: Reference) -> State:
        classes = range(reference.subject.anatomy.classes)
        if lacking := [label for label in classes if not self.table.get(label)]:
            raise OptionError(
                f"The table must list parts for each class from 0 to {classes[-1]}. It lacks {lacking[:8]}."
            )
        expected = [[part in self.table[label] for part in self.parts] for label in classes]
        return {"parts": list(self.parts), "expected": np.array(expected, np.float32)}

    def precomputes(self, state: State) -> bool:
        return True

    def precompute(self, state: State, unit: np.ndarray) -> np.ndarray:
        if state["parts"] != self.parts:
            raise ModelError(f"The calibration is for the parts {state['parts']}. Calibrate with this extractor.")
        wanted = (len(unit), len(self.parts))
        found = np.asarray(type(self).extract(unit), np.float32) if len(unit) else np.zeros(wanted, np.float32)
        if found.shape != wanted or (found < 0).any() or (found > 1).any():
            raise ModelError(
                f"The extractor must return chances from 0 to 1, of shape {wanted}. Received: {found.shape}."
            )
        return found

    def evidence(self, state: State, run: Run) -> Tensor:
        found, expected = run.precomputed[self.name], ops.matmul(run.predicted, state["expected"])
        both, either = (ops.sum(join(found, expected), 1, keepdims=True) for join in (ops.minimum, ops.maximum))
        return 1 - both / either
