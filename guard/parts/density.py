"""A kernel density for each class."""

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.parts.features import is_marked, squared_distances
from guard.parts.heads import Parameters


def fit_density(rows: np.ndarray, labels: np.ndarray, classes: int, bandwidth: float = 0) -> Parameters:
    """A bandwidth of 0 takes half the median distance from a row to its nearest classmate."""
    from sklearn.metrics import pairwise_distances

    centre = rows.mean(axis=0)
    bank, labels = rows - centre, labels[: len(rows)]
    distances = pairwise_distances(bank)
    nearest = np.where((labels[:, None] == labels) & (distances > 0), distances, np.inf).min(axis=1)
    usual = np.median(nearest[np.isfinite(nearest)]) if np.isfinite(nearest).any() else distances.mean()
    return {
        "centre": centre,
        "bank": bank,
        "labels": labels.astype(np.int32),
        "counts": np.bincount(labels, minlength=classes).astype(np.float32),
        "bandwidth": bandwidth or max(float(usual) / 2, 1e-6),
    }


def log_density(density: Parameters, features: Tensor, predicted: Tensor) -> Tensor:
    """A class with no stored features is measured against all of them."""
    exponents = -squared_distances(features - density["centre"], density["bank"]) / (2 * density["bandwidth"] ** 2)
    absent = ops.sum(predicted * density["counts"], axis=1, keepdims=True) == 0
    members = ops.logical_or(is_marked(density["labels"], predicted) > 0, absent)
    total = ops.logsumexp(ops.where(members, exponents, -1e30), axis=1)
    return total - ops.log(ops.sum(ops.cast(members, "float32"), axis=1))
