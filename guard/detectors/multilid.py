"""multiLID (Lorenz, Keuper and Keuper, VISAPP 2023)."""

from dataclasses import dataclass

from keras import ops

from guard.backend import Tensor
from guard.detectors.base import State
from guard.detectors.lid import IntrinsicDimension
from guard.detectors.registry import register
from guard.parts.perceptron import Network
from guard.run import Run


@register
@dataclass(frozen=True)
class MultiLid(IntrinsicDimension):
    """A small network on the terms that `lid` averages: -ln(r_i / r_k) for each neighbour in each layer.

    Options:
        k, bank, every_layer: As for `lid`.
    """

    name = "multilid"
    head = Network()

    def evidence(self, state: State, run: Run) -> Tensor:
        return ops.concatenate([ops.log(each[:, -1:] / each[:, :-1]) for each in self.distances(state, run)], axis=1)
