"""I-defender: Gaussian mixtures of hidden states (Zheng and Hong, NeurIPS 2018)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import is_marked, layer_rows, squared_distances
from guard.parts.gaussians import fit_components, projected, whitener
from guard.parts.heads import bounded_iterations
from guard.run import Run
from guard.specs import require_range

_WIDEST, _COMPONENTS, _ROWS_EACH = 2048, 48, 25


@register
@dataclass(frozen=True)
class GaussianMixtures(Detector):
    """Minus the log-likelihood of the last layer under its predicted class's mixture, against that class's median.

    All Gaussians share one covariance, since a class may have only a few inputs.

    Options:
        components: The most Gaussians for a class. Each needs 25 inputs.
    """

    components: int = 4
    name = "gmm"
    needs_layers = True
    needs = "clean data, several of each class; labels help"
    cost = "one projection"

    def __post_init__(self) -> None:
        require_range("gmm:components", self.components, 1, 64)

    def prepare(self, reference: Reference) -> State:
        reference.learnable(self.name)
        return {"layers": reference.subject.anatomy.chosen[-1:]}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {"features": layer_rows(run, state["layers"][0], _WIDEST)}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        from sklearn.mixture import GaussianMixture

        usable = reference.learnable(self.name)
        features, labels = rows["features"][usable], reference.labels[usable]
        components = fit_components(features, min(_COMPONENTS, len(features) // 4), reference.rng)
        values, gaussians, residuals = projected(components, features).astype(np.float64), [], []
        for label in np.unique(labels):
            own = values[labels == label]
            count, seed = np.clip(len(own) // _ROWS_EACH, 1, self.components), reference.rng.integers(2**31)
            with bounded_iterations():
                mixture = GaussianMixture(int(count), covariance_type="spherical", random_state=int(seed)).fit(own)
            residuals.append(own - mixture.means_[mixture.predict(own)])
            gaussians += [(label, mean, share) for mean, share in zip(mixture.means_, mixture.weights_, strict=True)]
        axes, (owners, means, shares) = whitener(np.vstack(residuals)), map(np.array, zip(*gaussians, strict=True))
        usual = [np.median(((each @ axes) ** 2).sum(axis=1)) / 2 for each in residuals]
        return {
            **state,
            "centre": components["centre"],
            "axes": components["axes"] @ axes,
            "means": (means @ axes).astype(np.float32),
            "offsets": (np.log(shares) + np.repeat(usual, np.unique(owners, return_counts=True)[1])).astype(np.float32),
            "owners": owners.astype(np.int32),
        }

    def evidence(self, state: State, run: Run) -> Tensor:
        distances = squared_distances(projected(state, self.collect(state, run)["features"]), state["means"])
        own = is_marked(state["owners"], run.predicted)
        foreign = (1 - own) * ops.max(own, axis=1, keepdims=True)  # A class with no mixture is measured against all.
        return -ops.logsumexp(state["offsets"] - distances / 2 - 1e20 * foreign, axis=1, keepdims=True)
