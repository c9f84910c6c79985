"""Principal components, and one Gaussian for each class with a shared covariance."""

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.parts.features import squared_distances
from guard.parts.heads import Parameters


def fit_components(rows: np.ndarray, most: int, rng: np.random.Generator) -> Parameters:
    """The centre and leading principal axes of the rows, with the variance along each."""
    from sklearn.utils.extmath import randomized_svd

    centre = rows.mean(axis=0)
    count = min(most, *rows.shape)
    _, singular, axes = randomized_svd(rows - centre, count, n_iter=3, random_state=int(rng.integers(2**31)))
    parts = {"centre": centre, "axes": axes.T, "variances": singular**2 / len(rows)}
    return {name: np.ascontiguousarray(part, np.float32) for name, part in parts.items()}


def projected(components: Parameters, rows: Tensor) -> Tensor:
    """For arrays and tensors alike."""
    return (rows - components["centre"]) @ components["axes"]


def whitener(residuals: np.ndarray) -> np.ndarray:
    """A matrix that gives zero-mean residuals unit covariance, shrunk as Ledoit and Wolf prescribe."""
    from sklearn.covariance import ledoit_wolf

    covariance, _ = ledoit_wolf(residuals.astype(np.float64), assume_centered=True)
    variances, axes = np.linalg.eigh(covariance)
    return (axes / np.sqrt(np.maximum(variances, 1e-6 * variances.max() + 1e-12))).astype(np.float32)


def fit_class_gaussians(rows: np.ndarray, labels: np.ndarray, classes: int) -> Parameters:
    """A class with too few rows for a mean of its own takes the overall mean."""
    centre = rows.mean(axis=0)
    counts = np.bincount(labels, minlength=classes)
    sums = np.zeros((classes, rows.shape[1]))
    np.add.at(sums, labels, rows - centre)
    means = np.where(counts[:, None] >= 3, sums / np.maximum(counts, 1)[:, None], 0)
    axes = whitener(rows - centre - means[labels])
    return {"centre": centre.astype(np.float32), "axes": axes, "means": (means @ axes).astype(np.float32)}


def class_distances(gaussians: Parameters, rows: Tensor) -> Tensor:
    """The squared Mahalanobis distance to each class: (rows, classes)."""
    return squared_distances(projected(gaussians, rows), gaussians["means"])


def log_mean_square(rows: Tensor) -> Tensor:
    return ops.log(ops.mean(rows * rows, axis=1) + 1e-6)
