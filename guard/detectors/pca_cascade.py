"""A cascade on convolutional filter statistics (Li and Li, ICCV 2017)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import as_maps
from guard.parts.gaussians import fit_components, projected
from guard.parts.heads import Stages
from guard.run import Run

_COMPONENTS, _POSITIONS = 32, 16


@register
@dataclass(frozen=True)
class ComponentCascade(Detector):
    """One linear stage for each layer, on each leading principal component of its channels: its mean size over
    positions, and its extremes. An input is as suspicious as its least suspicious stage finds it.
    """

    name = "pca_cascade"
    head = Stages()
    needs_layers = True
    most_rows = 500
    needs = "clean data, attacks"
    cost = "one projection for each layer"

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        found = {name: _positions(run.layers[name]) for name in state["layers"]}
        return {name: rows[:, :: rows.shape[1] // _POSITIONS | 1] for name, rows in found.items()}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        fits = {}
        for name, values in rows.items():
            found = fit_components(values.reshape(-1, values.shape[2]), _COMPONENTS, reference.rng)
            axes = found["axes"] / np.sqrt(found["variances"] + 1e-4 * found["variances"].max() + 1e-12)
            fits[name] = {"centre": found["centre"], "axes": np.pad(axes, ((0, 0), (0, _COMPONENTS - axes.shape[1])))}
        return {**state, "fits": fits}

    def evidence(self, state: State, run: Run) -> Tensor:
        stages = []
        for name in state["layers"]:
            white = projected(state["fits"][name], _positions(run.layers[name]))
            stages.append(ops.concatenate([ops.mean(ops.abs(white), 1), ops.min(white, 1), ops.max(white, 1)], axis=1))
        return ops.stack(stages, axis=1)


def _positions(layer: Tensor) -> Tensor:
    _, height, width, channels = as_maps(layer).shape
    return ops.reshape(layer, (-1, height * width, channels))
