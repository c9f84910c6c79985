"""The residual image (Pertigkiozoglou and Maragos, 2018)."""

from dataclasses import dataclass

from keras import ops

from guard import backend
from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.doubt import log_odds
from guard.parts.features import flattened
from guard.run import Run
from guard.specs import require_range


@register
@dataclass(frozen=True)
class ResidualImage(Detector):
    """Strengthen what the model ignores in an image, and score minus the log-odds of its answer on the result.

    What it uses is the last layer sent back through the model. The rest of the image is the residual.

    Options:
        step: The root mean square of what is added, as a share of the pixel range.
    """

    step: float = 0.04
    name = "residual"
    needs_images = needs_layers = True
    needs = "clean images"
    cost = "two more passes, and one back"

    def __post_init__(self) -> None:
        require_range("residual:step", self.step, 0, 1)

    def prepare(self, reference: Reference) -> State:
        return {"last": reference.subject.anatomy.chosen[-1]}

    def evidence(self, state: State, run: Run) -> Tensor:
        def energy(unit: Tensor) -> tuple[Tensor, None]:
            again = run.subject.run(run.weights, run.inputs_from([unit]), [state["last"]])
            return ops.sum(flattened(again.layers[state["last"]]) ** 2, axis=1), None

        ignored = _normalised(run.unit) - _normalised(backend.gradient(energy, run.unit)[0])
        changed = ops.clip(run.unit + self.step * _normalised(ignored), 0, 1)
        return -log_odds(run.rerun([changed])[0], run.predicted)[:, None]


def _normalised(images: Tensor) -> Tensor:
    centred = images - ops.mean(images, axis=(1, 2, 3), keepdims=True)
    return centred * ops.rsqrt(ops.mean(centred**2, axis=(1, 2, 3), keepdims=True) + 1e-10)
