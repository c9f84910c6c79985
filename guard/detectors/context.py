"""Neighbourhood context (Mao, Chen, Li, He and Xue, ICASSP 2020)."""

from dataclasses import dataclass

from keras import ops

from guard.backend import Tensor
from guard.detectors.base import State
from guard.detectors.registry import register
from guard.parts.banked import Banked
from guard.parts.neighbours import nearest_of
from guard.parts.perceptron import Network
from guard.run import Run
from guard.specs import require_range


@register
@dataclass(frozen=True)
class NeighbourContext(Banked):
    """A small network on the distances to the k nearest clean inputs of the predicted class, and of other classes.

    Options:
        k: Neighbours of each kind, in each layer.
    """

    k: int = 8
    name = "context"
    head = Network()
    needs = "clean data, attacks; labels help"

    def __post_init__(self) -> None:
        require_range("context:k", self.k, 1, 200)

    def evidence(self, state: State, run: Run) -> Tensor:
        mates, layers = self.classmates(state, run), self.distances(state, run)
        return ops.concatenate([nearest_of(each, kind, self.k) for each in layers for kind in (mates, 1 - mates)], 1)
