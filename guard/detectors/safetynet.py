"""SafetyNet (Lu, Issaranon and Forsyth, ICCV 2017)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import layer_rows, soft_above
from guard.parts.kernels import SupportVectors
from guard.run import Run

_WIDEST = 512


@register
@dataclass(frozen=True)
class SafetyNet(Detector):
    """An RBF machine on the last layer, with each unit cut to four levels at its clean quartiles."""

    name = "safetynet"
    head = SupportVectors(least_range=3)  # A unit that seldom fires must not be stretched to outweigh the rest.
    needs_layers = True
    needs = "clean data, attacks"
    cost = "kernels against up to 3,000 vectors"

    def prepare(self, reference: Reference) -> State:
        return {"layers": reference.subject.anatomy.chosen[-1:]}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {"units": layer_rows(run, state["layers"][0], _WIDEST)}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        edges = np.quantile(rows["units"], [0.25, 0.5, 0.75], axis=0).T.astype(np.float32)
        return {**state, "edges": edges, "ramp": 0.1 * float(rows["units"].std()) + 1e-9}

    def evidence(self, state: State, run: Run) -> Tensor:
        return ops.sum(soft_above(self.collect(state, run)["units"], state["edges"], state["ramp"]), axis=2)
