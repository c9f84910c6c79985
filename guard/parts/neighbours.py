"""Banks of clean activations, and an input's place among them."""

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.parts.features import squared_distances
from guard.parts.gaussians import fit_components, projected
from guard.parts.heads import Parameters

_COMPONENTS, _FAR = 128, 1e3


def nearest_distances(rows: Tensor, bank: Tensor, k: int, *, rising: bool = True) -> Tensor:
    """Never zero."""
    return ops.sqrt(1e-12 - ops.top_k(-squared_distances(rows, bank), min(k, bank.shape[0]), sorted=rising)[0])


def fit_bank(rows: np.ndarray, rng: np.random.Generator) -> Parameters:
    """Rows in their principal components, scaled to a total variance of 1."""
    components = fit_components(rows, _COMPONENTS, rng)
    components["axes"] /= np.sqrt(components.pop("variances").sum() + 1e-12)
    return {**components, "rows": projected(components, rows)}


def distances_to(bank: Parameters, rows: Tensor) -> Tensor:
    return ops.sqrt(squared_distances(projected(bank, rows), bank["rows"]) + 1e-6)


def top_shares(values: Tensor, k: int) -> Tensor:
    """Weights for each row's k largest values. They fade to nothing at the edge, so a tie cannot move a score."""
    edge = ops.top_k(values, min(k + 1, values.shape[1]))[0][:, -1:]
    weights = ops.relu(values - edge) + 1e-12
    return weights / ops.sum(weights, axis=1, keepdims=True)


def nearest_of(distances: Tensor, members: Tensor, k: int) -> Tensor:
    """The logs of the k smallest distances to the marked rows. Where there are too few, the rest are far."""
    return ops.log(-ops.top_k(-(distances + _FAR * (1 - members)), min(k, distances.shape[1]))[0])
