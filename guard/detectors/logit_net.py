"""Introspection: a network on the logits (Aigrain and Detyniecki, 2019)."""

from dataclasses import dataclass

from guard.backend import Tensor
from guard.detectors.base import Detector, State
from guard.detectors.registry import register
from guard.parts.doubt import logit_rows
from guard.parts.perceptron import Network
from guard.run import Run


@register
@dataclass(frozen=True)
class LogitNetwork(Detector):
    """A small network on the logits, both as they are and ranked. With many classes, only the top 32 count."""

    name = "logit_net"
    head = Network()
    needs = "clean data, attacks"
    cost = "one tiny network"

    def evidence(self, state: State, run: Run) -> Tensor:
        return logit_rows(run.logits)
