"""The softmax's divergence from uniform (Hendrycks and Gimpel, ICLR 2017)."""

from dataclasses import dataclass

from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, State
from guard.detectors.registry import register
from guard.parts.doubt import entropy
from guard.run import Run


@register
@dataclass(frozen=True)
class Divergence(Detector):
    """The log of the softmax's entropy. It ranks inputs as minus KL(softmax || uniform) does."""

    name = "divergence"
    cost = "none"

    def evidence(self, state: State, run: Run) -> Tensor:
        # Below this floor the top class's term is rounding error.
        return ops.log(entropy(run.logits) + 1e-4)[:, None]
