"""Anomaly detection of attacks (Miller, Wang and Kesidis, Neural Computation 2019)."""

from dataclasses import dataclass

from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Reference, State
from guard.detectors.mahalanobis import Mahalanobis
from guard.detectors.registry import register
from guard.parts.features import picked
from guard.parts.heads import Maximum
from guard.run import Run, top_class


@register
@dataclass(frozen=True)
class AnomalyDetection(Mahalanobis):
    """In each of the last two layers, class Gaussians name the likeliest other class. The evidence is log KL(P || Q)
    over that class and the predicted one, with P from the Gaussians and Q from the model. The score is the largest.
    """

    name = "ada"
    head = Maximum(standardise=False)

    def prepare(self, reference: Reference) -> State:
        # Early layers misname the class of many clean inputs, which would drown the rest.
        return {"layers": reference.subject.anatomy.chosen[-2:]}

    def evidence(self, state: State, run: Run) -> Tensor:
        columns = []
        for distances in self.distances(state, run):
            rival = ops.one_hot(top_class(-distances - 1e20 * run.predicted), run.logits.shape[1], dtype="float32")
            p, q = (
                ops.log_softmax(ops.stack([picked(logits, run.predicted), picked(logits, rival)], axis=1))
                for logits in (-distances / 2, run.logits)
            )
            columns.append(ops.log(ops.relu(ops.sum(ops.exp(p) * (p - q), axis=1)) + 1e-3))
        return ops.stack(columns, axis=1)
