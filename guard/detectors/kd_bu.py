"""Kernel density and Bayesian uncertainty (Feinman, Curtin, Shintre and Gardner, 2017)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.density import fit_density, log_density
from guard.parts.dropout import plan_dropout, sampled_logits
from guard.parts.features import layer_rows
from guard.parts.heads import Regression
from guard.run import Run
from guard.specs import require_range

_WIDEST = 2048


@register
@dataclass(frozen=True)
class DensityAndUncertainty(Detector):
    """Logistic regression on two numbers:

    - log mean_i exp(-|z - z_i|^2 / 2h^2), over the stored last-layer features z_i of the predicted class;
    - log of the softmax's variance over dropout samples, averaged over classes. Without dropout it is left out.

    Options:
        samples: Dropout samples. The paper takes 50.
        bandwidth: h. 0 takes half the median distance from a stored feature to its nearest classmate.
        bank: The most features to store.
    """

    samples: int = 8
    bandwidth: float = 0.0
    bank: int = 2000
    name = "kd_bu"
    head = Regression()
    needs_layers = True
    needs = "clean data, attacks; dropout if there is any"
    cost = "8 reruns of the layers from the first dropout on"

    def __post_init__(self) -> None:
        require_range("kd_bu:samples", self.samples, 2, 200)
        require_range("kd_bu:bandwidth", self.bandwidth, 0, 1e9)
        require_range("kd_bu:bank", self.bank, 10, 20_000)

    @property
    def most_rows(self) -> int:
        return self.bank

    def prepare(self, reference: Reference) -> State:
        last = reference.subject.anatomy.chosen[-1]
        plan = plan_dropout(reference.subject, reference.sample, self.samples, reference.rng)
        if plan is None:
            return {"layers": [last], "dropout": None, "notes": ["the model has no dropout, so density is used alone."]}
        return {"layers": [last, plan["first"]], "dropout": plan}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {"features": layer_rows(run, state["layers"][0], _WIDEST)}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        classes = reference.subject.anatomy.classes
        return {**state, **fit_density(rows["features"], reference.labels, classes, self.bandwidth)}

    def evidence(self, state: State, run: Run) -> Tensor:
        columns = [log_density(state, self.collect(state, run)["features"], run.predicted)]
        if state["dropout"]:
            variance = ops.var(ops.softmax(sampled_logits(state["dropout"], run)), axis=1)
            columns.append(ops.log(ops.mean(variance, axis=1) + 1e-8))
        return ops.stack(columns, axis=1)
