"""Histograms of the first layer (Pertigkiozoglou and Maragos, 2018)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import channel_means, flattened, on_grid, soft_above
from guard.parts.kernels import SupportVectors
from guard.run import Run

_MOST_CHANNELS, _MOST_VALUES = 64, 4096
_SHARES = np.array([0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99])


@register
@dataclass(frozen=True)
class Histogram(Detector):
    """An RBF machine on the first chosen layer: each channel's mean size, and a histogram of all the sizes."""

    name = "histogram"
    head = SupportVectors()
    needs_layers = True
    most_rows = 200
    needs = "clean data, attacks"
    cost = "one histogram and one SVM"

    def prepare(self, reference: Reference) -> State:
        return {"layers": reference.subject.anatomy.chosen[:1]}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        sizes = flattened(ops.abs(run.layers[state["layers"][0]]))
        return {"sizes": sizes[:, :: sizes.shape[1] // _MOST_VALUES | 1]}  # An odd stride meets every channel.

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        active = np.append(rows["sizes"][rows["sizes"] > 0], 0)
        return {
            **state,
            "edges": np.quantile(active, _SHARES).astype(np.float32),
            "ramp": 0.1 * float(active.std()) + 1e-9,
        }

    def evidence(self, state: State, run: Run) -> Tensor:
        means = channel_means(ops.abs(run.layers[state["layers"][0]]))
        above = soft_above(self.collect(state, run)["sizes"], state["edges"], state["ramp"])
        return ops.concatenate([on_grid(means, means.shape[1:], _MOST_CHANNELS), ops.mean(above, axis=1)], axis=1)
