"""The abnormality module (Hendrycks and Gimpel, ICLR 2017)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.doubt import ranked
from guard.parts.features import input_rows, layer_rows, on_grid
from guard.parts.networks import apply_layer
from guard.parts.perceptron import Network
from guard.run import Run

_WIDEST_LAYER, _WIDEST_INPUT, _REGIONS = 512, 1024, 16


@register
@dataclass(frozen=True)
class Abnormality(Detector):
    """A network on the ranked logits, and on how badly a linear decoder rebuilds the input from the last layer."""

    name = "abnormality"
    head = Network()
    needs_layers = needs_numbers = True
    needs = "clean data, attacks"
    cost = "one matrix product and a tiny network"

    def prepare(self, reference: Reference) -> State:
        return {"layers": reference.subject.anatomy.chosen[-1:]}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {"code": layer_rows(run, state["layers"][0], _WIDEST_LAYER), "input": input_rows(run, _WIDEST_INPUT)}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        from sklearn.linear_model import RidgeCV

        code = rows["code"].astype(np.float64)
        ridge = RidgeCV((code.var() + 1e-9) * np.logspace(0, 4, 5)).fit(code, rows["input"])
        kernel = np.atleast_2d(ridge.coef_).T.astype(np.float32)
        return {**state, "decoder": {"kernel": kernel, "bias": ridge.intercept_.astype(np.float32)}}

    def evidence(self, state: State, run: Run) -> Tensor:
        rows = self.collect(state, run)
        errors = (apply_layer(state["decoder"], rows["code"]) - rows["input"]) ** 2
        by_region = on_grid(errors, errors.shape[1:], _REGIONS)
        return ops.concatenate([ranked(run.logits), ops.log(by_region + 1e-5)], axis=1)
