"""A classifier on raw inputs (Gong, Wang and Ku, 2017)."""

from dataclasses import dataclass

from guard.backend import Tensor
from guard.detectors.base import Detector, State
from guard.detectors.registry import register
from guard.parts.convolutions import Convolutions
from guard.parts.features import as_maps, central, input_rows
from guard.parts.heads import Head
from guard.run import Run
from guard.specs import require_range

_SIDE, _WIDEST = 32, 2048


@register
@dataclass(frozen=True)
class RawInput(Detector):
    """A small network that never sees the model. Of a large image, it reads the middle 32x32 pixels.

    Options:
        steps: Training batches.
    """

    steps: int = 1500
    name = "raw_input"
    needs_numbers = True
    needs = "clean data, attacks"
    cost = "one small network"

    def __post_init__(self) -> None:
        require_range("raw_input:steps", self.steps, 1, 1_000_000)

    @property
    def head(self) -> Head:
        return Convolutions(self.steps)

    def evidence(self, state: State, run: Run) -> Tensor:
        return central(run.unit, _SIDE) if run.subject.takes_images else as_maps(input_rows(run, _WIDEST))
