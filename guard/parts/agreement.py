"""Whether a layer supports the model's answer: attacks that flip the last layers often leave earlier ones behind."""

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.parts.features import margin, picked
from guard.parts.gaussians import fit_class_gaussians, fit_components, projected
from guard.parts.heads import Parameters

_COMPONENTS = 64


def fit_agreement(layers: list[np.ndarray], logits: np.ndarray, rng: np.random.Generator) -> Parameters:
    """For each layer: principal components, class Gaussians in them, and a ridge regression from them to the logits.

    The regression needs no examples of a class, so it still works with a thousand classes and few images.
    """
    from sklearn.linear_model import RidgeCV

    inputs, stacked = [], []
    for rows in layers:
        components = fit_components(rows, min(_COMPONENTS, len(rows) // 4), rng)
        values, variances = projected(components, rows), components["variances"]
        gaussians = fit_class_gaussians(values, logits.argmax(axis=1), logits.shape[1])
        ridge = RidgeCV((variances.mean() + 1e-9) * np.logspace(-1, 4, 8)).fit(values.astype(np.float64), logits)
        spare = (0, _COMPONENTS - len(variances))  # Equal widths let all layers share each operation.
        inputs.append({"centre": components["centre"], "axes": np.pad(components["axes"], ((0, 0), spare))})
        stacked.append(
            {
                "whitening": np.pad(gaussians["axes"], (spare, spare)),
                "means": np.pad(gaussians["means"].T, (spare, (0, 0))),
                "regression": np.pad(ridge.coef_.T, (spare, (0, 0))),
                "intercept": ridge.intercept_[None],
                "floor": np.full(1, 1e-2 * variances.sum() + 1e-9),
            }
        )
    return {
        "inputs": inputs,
        **{name: np.stack([fit[name] for fit in stacked]).astype(np.float32) for name in stacked[0]},
    }


def agreement(fit: Parameters, layers: list[Tensor], logits: Tensor, predicted: Tensor) -> Tensor:
    """Six numbers for each layer. Inside, tensors are (layers, rows, ...)."""
    centred = [rows - part["centre"] for rows, part in zip(layers, fit["inputs"], strict=True)]
    values = ops.stack([ops.matmul(rows, part["axes"]) for rows, part in zip(centred, fit["inputs"], strict=True)])
    unexplained = ops.stack([ops.sum(rows * rows, axis=1) for rows in centred]) - ops.sum(values * values, axis=2)
    white = ops.matmul(values, fit["whitening"])
    nearness = 2 * ops.matmul(white, fit["means"]) - ops.sum(fit["means"] ** 2, axis=1, keepdims=True)
    expected = ops.matmul(values, fit["regression"]) + fit["intercept"]
    error = logits - expected
    sizes = [
        ops.relu(ops.sum(white * white, axis=2) - picked(nearness, predicted)) + 1,
        ops.relu(unexplained) + fit["floor"],
        ops.mean(error * error, axis=2) + 1e-2,
    ]
    leads = [margin(nearness, predicted) / 4, margin(expected, predicted), picked(error, predicted)]
    columns = ops.concatenate([ops.log(ops.concatenate(sizes)), compressed(ops.concatenate(leads))])
    return ops.transpose(columns)


def compressed(x: Tensor) -> Tensor:
    """Linear near zero and logarithmic far from it, so that heavy tails do not rule a head."""
    return ops.sign(x) * ops.log(1 + ops.abs(x))
