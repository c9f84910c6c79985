"""The variance of late principal components (Hendrycks and Gimpel, ICLR workshop 2017)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import flattened, input_rows
from guard.parts.gaussians import fit_components, log_mean_square, projected
from guard.parts.patches import patch_covariance, whitening_filters
from guard.run import Run

_SIDE, _WIDEST = 5, 512


@register
@dataclass(frozen=True)
class LateComponents(Detector):
    """The log mean square of the weakest third of the whitened principal components.

    For images they are those of 5x5 patches: whole images have more components than a few thousand can estimate.
    """

    name = "pca"
    needs_numbers = True
    cost = "one small convolution"

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {} if run.subject.takes_images else {"input": input_rows(run, _WIDEST)}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        if reference.subject.takes_images:
            filters = whitening_filters(patch_covariance(reference.unit, _SIDE, reference.rng), _SIDE)
            return {"filters": filters[..., : filters.shape[3] // 3]}
        found = fit_components(rows["input"], len(rows["input"]) // 3, reference.rng)
        axes = found["axes"] / np.sqrt(found["variances"] + 1e-6 * found["variances"].max() + 1e-12)
        return {"centre": found["centre"], "axes": axes[:, 2 * axes.shape[1] // 3 :]}

    def evidence(self, state: State, run: Run) -> Tensor:
        if "filters" in state:
            late = flattened(ops.conv(run.unit, state["filters"], data_format="channels_last"))
        else:
            late = projected(state, self.collect(state, run)["input"])
        return log_mean_square(late)[:, None]
