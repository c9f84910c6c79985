"""Mahalanobis distance in hidden layers (Lee, Lee, Lee and Shin, NeurIPS 2018)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import channel_means, on_grid, picked
from guard.parts.gaussians import class_distances, fit_class_gaussians
from guard.parts.heads import Maximum
from guard.run import Run

_WIDEST = 1024


@register
@dataclass(frozen=True)
class Mahalanobis(Detector):
    """In each layer, sqrt((z - m)' S^-1 (z - m)): z holds the channel means, m is the predicted class's mean, and S
    is one shrunk covariance. The score is the largest distance, in standard deviations of clean inputs.

    The paper takes the nearest class, nudges the input and weighs layers by regression. This form needs neither a
    gradient nor attacks.
    """

    name = "mahalanobis"
    head = Maximum(standardise=True)
    needs_layers = True
    needs = "clean data"
    cost = "one small matrix product for each layer"

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        means = {name: channel_means(run.layers[name]) for name in state["layers"]}
        return {name: on_grid(rows, rows.shape[1:], _WIDEST) for name, rows in means.items()}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        classes = reference.subject.anatomy.classes
        return {
            **state,
            "gaussians": {name: fit_class_gaussians(rows[name], reference.labels, classes) for name in rows},
        }

    def distances(self, state: State, run: Run) -> list[Tensor]:
        return [class_distances(state["gaussians"][name], rows) for name, rows in self.collect(state, run).items()]

    def evidence(self, state: State, run: Run) -> Tensor:
        return ops.sqrt(ops.stack([picked(each, run.predicted) for each in self.distances(state, run)], axis=1) + 1e-12)
