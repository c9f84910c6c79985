"""Feature squeezing (Xu, Evans and Qi, NDSS 2018)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor, to_numpy
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.squeezers import bit_depth, is_two_tone, median_2x2, non_local_means
from guard.run import Run
from guard.specs import require_range


@register
@dataclass(frozen=True)
class FeatureSqueezing(Detector):
    """max over squeezers q of |f(x) - f(q(x))|_1, where f is the model's softmax.

    The squeezers are a lower bit depth, a 2x2 median and non-local means. They go through the model as one batch.

    Options:
        bits: The depth. 0 picks the lowest that keeps 97% of clean predictions.
        median, nlm: Whether to use each filter. Two-tone images, such as digits, skip non-local means.
    """

    bits: int = 0
    median: bool = True
    nlm: bool = True
    name = "fs"
    needs_images = True
    needs = "clean images"
    cost = "3 more passes, and a filter outside the graph"

    def __post_init__(self) -> None:
        require_range("fs:bits", self.bits, 0, 8)

    def prepare(self, reference: Reference) -> State:
        return {"bits": self.bits or _lowest_depth(reference), "nlm": self.nlm and not is_two_tone(reference.unit)}

    def precomputes(self, state: State) -> bool:
        return state["nlm"]

    def precompute(self, state: State, unit: np.ndarray) -> np.ndarray:
        return non_local_means(unit)

    def evidence(self, state: State, run: Run) -> Tensor:
        copies = [bit_depth(run.unit, state["bits"])]
        copies += [median_2x2(run.unit)] if self.median else []
        copies += [run.precomputed[self.name]] if state["nlm"] else []
        return ops.transpose(ops.sum(ops.abs(ops.softmax(run.rerun(copies)) - ops.softmax(run.logits)), axis=2))


def _lowest_depth(reference: Reference) -> int:
    subject, sample = reference.subject, [part[:256] for part in reference.sample]
    field = subject.inputs.field
    unit, before = field.to_unit(sample[subject.inputs.primary]), subject.logits(sample).argmax(axis=1)
    for bits in range(1, 6):
        squeezed = field.as_delivered(to_numpy(bit_depth(unit, bits)), unit)
        if (subject.logits(subject.inputs.with_primary(sample, squeezed)).argmax(axis=1) == before).mean() >= 0.97:
            return bits
    return 6
