"""RAID: a classifier on the neurons that attacks move most (Eniser, Christakis and Wüstholz, 2020)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import layer_rows
from guard.parts.perceptron import Network
from guard.run import Run
from guard.specs import require_range

_WIDEST, _PAIRS = 1024, 400


@register
@dataclass(frozen=True)
class Raid(Detector):
    """A small network on a secret random choice from the half of the neurons that attacks change most.

    Options:
        neurons: How many to watch.
    """

    neurons: int = 128
    name = "raid"
    head = Network()
    needs_layers = True
    needs = "clean data, attacks"
    cost = "one tiny network"

    def __post_init__(self) -> None:
        require_range("raid:neurons", self.neurons, 1, 4096)

    def prepare(self, reference: Reference) -> State:
        subject, pilot, layers = reference.subject, reference.attacked(), list(reference.subject.anatomy.chosen)
        read = subject.compile(lambda weights, flat: _neurons(subject.run(weights, flat, layers), layers))
        pairs = reference.rng.permutation(len(pilot.fooling))[:_PAIRS]
        clean, attacked = (read([part[pairs] for part in batch]) for batch in (pilot.clean, pilot.attacked))
        moved = np.argsort(-np.abs(attacked - clean).mean(axis=0), kind="stable")
        watched = reference.rng.permutation(moved[: (len(moved) + 1) // 2])[: self.neurons]
        return {"layers": layers, "watched": np.sort(watched).astype(np.int32)}

    def evidence(self, state: State, run: Run) -> Tensor:
        return ops.take(_neurons(run, state["layers"]), state["watched"], axis=1)


def _neurons(run: Run, layers: list[str]) -> Tensor:
    return ops.concatenate([layer_rows(run, name, _WIDEST) for name in layers], axis=1)
