"""What clean images look like up close, learnt from the covariance of their small patches."""

import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view

from guard.backend import Tensor
from guard.parts.features import flattened
from guard.parts.heads import Parameters
from guard.parts.squeezers import edge_padded

_PATCHES = 60_000


def patch_covariance(images: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """Over values ordered by (row, column, channel)."""
    windows = sliding_window_view(images, (side, side), axis=(1, 2))
    picks = tuple(rng.integers(size, size=_PATCHES) for size in windows.shape[:3])
    return np.cov(windows[picks].transpose(0, 2, 3, 1).reshape(_PATCHES, -1), rowvar=False)


def whitening_filters(covariance: np.ndarray, side: int) -> np.ndarray:
    """A convolution kernel: one filter for each principal component, scaled to unit variance."""
    variances, axes = np.linalg.eigh(covariance)
    rounding_noise = (1 / 255) ** 2 / 12
    return (
        (axes / np.sqrt(np.maximum(variances, 0) + rounding_noise))
        .reshape(side, side, -1, len(axes))
        .astype(np.float32)
    )


def wiener_matrix(covariance: np.ndarray, noise: float) -> np.ndarray:
    """The best linear estimate of centred values from a copy with white noise of that size."""
    return np.linalg.solve(covariance + noise**2 * np.eye(len(covariance)), covariance)


def wiener_filter(covariance: np.ndarray, side: int, noise: float) -> np.ndarray:
    """A convolution kernel that estimates a patch's centre pixel."""
    return (
        wiener_matrix(covariance, noise)
        .reshape(side, side, -1, side * side, len(covariance) // side**2)[..., side**2 // 2, :]
        .astype(np.float32)
    )


def filtered(images: Tensor, kernel: Tensor, shift: int) -> Tensor:
    """Images of the same size, moved `shift` pixels along the diagonal."""
    reach = kernel.shape[0] // 2
    padded = edge_padded(images, reach + shift, reach - shift)
    return ops.clip(ops.conv(padded, kernel, data_format="channels_last"), 0, 1)


def stride_for(shape: tuple[int, ...]) -> int:
    """In a large image, every second patch tells as much as all of them."""
    return 2 if min(shape[1:3]) > 96 else 1


def band_matrix(components: int, bands: int = 6) -> np.ndarray:
    """Averages neighbouring components into bands. A head that saw each one would overfit."""
    members = np.arange(components) * min(bands, components) // components == np.arange(min(bands, components))[:, None]
    return (members / members.sum(axis=1, keepdims=True)).T.astype(np.float32)


def fit_patch_statistics(images: np.ndarray, rng: np.random.Generator) -> Parameters:
    filters = whitening_filters(patch_covariance(images, 3, rng), 3)
    return {"filters": filters, "bands": band_matrix(filters.shape[3]), "stride": stride_for(images.shape)}


def patch_statistics(fit: Parameters, images: Tensor) -> Tensor:
    """For each band of whitened 3x3 patches: the log response on average, at its peak, and by region."""
    responses = ops.abs(ops.conv(images, fit["filters"], fit["stride"], data_format="channels_last"))
    region = tuple(min(3, size) for size in responses.shape[1:3])
    means, peaks = (
        pool(responses, region, region, data_format="channels_last") for pool in (ops.average_pool, ops.max_pool)
    )
    local = ops.log(means + 0.03)
    overall = [ops.log(found + 1e-2) for found in (ops.mean(means, (1, 2)), ops.max(peaks, (1, 2)))]
    statistics = ops.stack([*overall, ops.mean(local, (1, 2)), ops.min(local, (1, 2))], axis=1)
    return flattened(ops.matmul(statistics, fit["bands"]))
