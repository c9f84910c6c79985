"""Deep nearest neighbours (Carrara et al., CBMI 2017; Papernot and McDaniel, 2018)."""

from dataclasses import dataclass

from keras import ops

from guard.backend import Tensor
from guard.detectors.base import State
from guard.detectors.registry import register
from guard.parts.banked import Banked
from guard.parts.neighbours import nearest_of, top_shares
from guard.run import Run
from guard.specs import require_range


@register
@dataclass(frozen=True)
class NearestNeighbours(Banked):
    """The weighted share of the k nearest neighbours that have another class, summed over three layers.

    Most clean inputs have none, so a little of the distance to the nearest classmate breaks the tie.

    Options:
        k: Neighbours in each layer.
    """

    k: int = 20
    name = "knn"
    needs = "clean data; labels help"

    def __post_init__(self) -> None:
        require_range("knn:k", self.k, 1, 1000)

    def evidence(self, state: State, run: Run) -> Tensor:
        mates = self.classmates(state, run)
        return sum(
            ops.sum(top_shares(-each, self.k) * (1 - mates), axis=1, keepdims=True) + 0.01 * nearest_of(each, mates, 1)
            for each in self.distances(state, run)
        )
