"""Softmax confidence (Hendrycks and Gimpel, ICLR 2017)."""

from dataclasses import dataclass

from guard.backend import Tensor
from guard.detectors.base import Detector, State
from guard.detectors.registry import register
from guard.parts.doubt import log_odds
from guard.run import Run


@register
@dataclass(frozen=True)
class Softmax(Detector):
    """log((1 - p) / p), where p is the predicted class's probability."""

    name = "softmax"
    cost = "none"

    def evidence(self, state: State, run: Run) -> Tensor:
        return -log_odds(run.logits, run.predicted)[:, None]
