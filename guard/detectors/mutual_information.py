"""Mutual information under dropout (Smith and Gal, UAI 2018; Sheikholeslami, Jain and Giannakis, 2019)."""

from dataclasses import dataclass

from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.doubt import entropy
from guard.parts.dropout import plan_dropout, sampled_logits
from guard.run import Run
from guard.specs import require_range

_RATE_WITHOUT_DROPOUT = 0.1


@register
@dataclass(frozen=True)
class MutualInformation(Detector):
    """The log of: the entropy of the mean softmax over dropout samples, less the mean of their entropies.

    Options:
        samples: Dropout samples.
        rate: Drop this share of the last three chosen layers' units. 0 uses the model's own dropout, if it has any.
    """

    samples: int = 8
    rate: float = 0.0
    name = "mutual_information"
    needs_layers = True
    cost = "8 reruns of the layers from the first dropout on"

    def __post_init__(self) -> None:
        require_range("mutual_information:samples", self.samples, 2, 200)
        require_range("mutual_information:rate", self.rate, 0, 0.9)

    def prepare(self, reference: Reference) -> State:
        arguments = reference.subject, reference.sample, self.samples, reference.rng
        plan = plan_dropout(*arguments, self.rate) or plan_dropout(*arguments, _RATE_WITHOUT_DROPOUT) or {}
        return {"layers": [plan["first"]], "dropout": plan}

    def evidence(self, state: State, run: Run) -> Tensor:
        logits = sampled_logits(state["dropout"], run)
        together = entropy(ops.logsumexp(ops.log_softmax(logits), axis=1))
        return ops.log(ops.relu(together - ops.mean(entropy(logits), axis=1)) + 1e-3)[:, None]
