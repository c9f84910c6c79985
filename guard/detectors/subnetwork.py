"""A detector subnetwork on activations (Metzen, Genewein, Fischer and Bischoff, ICLR 2017)."""

from dataclasses import dataclass

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.convolutions import Convolutions
from guard.parts.features import layer_map
from guard.parts.heads import Head
from guard.run import Run
from guard.specs import require_range

_WIDEST = 8192


@register
@dataclass(frozen=True)
class Subnetwork(Detector):
    """A small convolutional network that branches off one layer.

    Options:
        depth: Which of the chosen layers, from 0 (the first) to 1 (the last).
        steps: Training batches.
    """

    depth: float = 0.3
    steps: int = 1500
    name = "subnetwork"
    needs_layers = True
    needs = "clean data, attacks"
    cost = "one small network"

    def __post_init__(self) -> None:
        require_range("subnetwork:depth", self.depth, 0, 1)
        require_range("subnetwork:steps", self.steps, 1, 1_000_000)

    @property
    def head(self) -> Head:
        return Convolutions(self.steps)

    def prepare(self, reference: Reference) -> State:
        chosen = reference.subject.anatomy.chosen
        return {"layers": [chosen[round(self.depth * (len(chosen) - 1))]]}

    def evidence(self, state: State, run: Run) -> Tensor:
        return layer_map(run, state["layers"][0], _WIDEST)
