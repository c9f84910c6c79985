"""Support vector machines: scikit-learn fits them, and their numbers are scored as tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.parts.features import squared_distances
from guard.parts.heads import Head, Lessons, Parameters, fit_scaler, scaled

MOST_ROWS = 3000
"""A machine is fitted on at most this many rows, which also caps its support vectors."""


def scale_gamma(rows: np.ndarray) -> float:
    """One over the rows' total variance, so that typical kernel values are neither 0 nor 1."""
    return 1 / max(float(rows.var(axis=0).sum()), 1e-12)


def machine(
    vectors: np.ndarray, coefficients: np.ndarray, bias: np.ndarray, gamma: float, kernel: str = "rbf"
) -> Parameters:
    """`coefficients` has a column for each decision. Rows that no decision uses are dropped."""
    used = coefficients.any(axis=1)
    centre = vectors.mean(axis=0) * (kernel == "rbf")
    arrays = {"centre": centre, "vectors": vectors[used] - centre, "coefficients": coefficients[used], "bias": bias}
    return {**{name: np.asarray(part, np.float32) for name, part in arrays.items()}, "gamma": gamma, "kernel": kernel}


def machine_of(fitted: Any) -> Parameters:
    """From a binary `SVC` or a `OneClassSVM` with a numeric gamma."""
    return machine(fitted.support_vectors_, fitted.dual_coef_.T, fitted.intercept_, fitted.gamma, fitted.kernel)


def _exponents(svm: Parameters, rows: Tensor) -> Tensor:
    return -svm["gamma"] * squared_distances(rows - svm["centre"], svm["vectors"])


def decisions(svm: Parameters, rows: Tensor) -> Tensor:
    """scikit-learn's `decision_function`, shaped (rows, decisions)."""
    if svm["kernel"] == "sigmoid":
        kernel = ops.tanh(svm["gamma"] * ops.matmul(rows, ops.transpose(svm["vectors"])))
    else:
        kernel = ops.exp(_exponents(svm, rows))
    return ops.matmul(kernel, svm["coefficients"]) + svm["bias"]


def novelty(svm: Parameters, rows: Tensor) -> Tensor:
    """-log of a one-class machine's `score_samples`. Unlike its decision, this keeps growing far from the data."""
    return -ops.logsumexp(_exponents(svm, rows) + ops.log(svm["coefficients"][:, 0]), axis=1)


def fit_one_class(rows: np.ndarray, nu: float, gamma: float = 0) -> Parameters:
    from sklearn.svm import OneClassSVM

    return machine_of(OneClassSVM(nu=nu, gamma=gamma or scale_gamma(rows)).fit(rows[:MOST_ROWS]))


def fit_one_versus_rest(rows: np.ndarray, labels: np.ndarray, penalty: float) -> tuple[Parameters, np.ndarray]:
    """An RBF machine for each class, and each row's decisions by machines that did not see it."""
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.model_selection import StratifiedKFold
    from sklearn.svm import SVC

    gamma, classes = scale_gamma(rows), np.unique(labels)
    kernel = rbf_kernel(rows.astype(np.float64), gamma=gamma)

    def solve(used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coefficients, bias, gram = (
            np.zeros((len(rows), len(classes))),
            np.zeros(len(classes)),
            kernel[np.ix_(used, used)],
        )
        for column, label in enumerate(classes):
            fitted = SVC(C=penalty, kernel="precomputed").fit(gram, labels[used] == label)
            coefficients[used[fitted.support_], column], bias[column] = fitted.dual_coef_[0], fitted.intercept_[0]
        return coefficients, bias

    unseen = np.zeros((len(rows), len(classes)), np.float32)
    for used, left_out in StratifiedKFold(3).split(rows, labels):
        coefficients, bias = solve(used)
        unseen[left_out] = kernel[left_out] @ coefficients + bias
    return machine(rows, *solve(np.arange(len(rows))), gamma), unseen


@dataclass(frozen=True)
class SupportVectors(Head):
    """A two-class machine on evidence scaled to [-1, 1]. A gamma of 0 is set from the data."""

    kernel: str = "rbf"
    penalty: float = 10.0
    gamma: float = 0.0
    least_range: float = 1e-6
    supervised = True

    def estimator(self, lessons: Lessons) -> tuple[Parameters, Any]:
        from sklearn.svm import SVC

        low, high = np.quantile(lessons.evidence, [0.01, 0.99], axis=0).astype(np.float32)
        scaler = {"centre": (low + high) / 2, "gain": 2 / np.maximum(high - low, self.least_range)}
        rows = lessons.rng.permutation(len(lessons.evidence))[:MOST_ROWS]
        evidence = scaled(scaler, lessons.evidence[rows])
        svm = SVC(
            C=self.penalty, kernel=self.kernel, gamma=self.gamma or scale_gamma(evidence), class_weight="balanced"
        )
        return scaler, svm.fit(evidence, lessons.hostile[rows])

    def fit(self, lessons: Lessons) -> Parameters:
        scaler, fitted = self.estimator(lessons)
        return {**scaler, "svm": machine_of(fitted)}

    def score(self, parameters: Parameters, evidence: Tensor) -> Tensor:
        return decisions(parameters["svm"], scaled(parameters, evidence))[:, 0]


@dataclass(frozen=True)
class OneClass(Head):
    """How unlike clean evidence a row is, by a one-class machine."""

    nu: float = 0.1

    def fit(self, lessons: Lessons) -> Parameters:
        clean = lessons.evidence[lessons.pristine]
        scaler = fit_scaler(clean)
        return {**scaler, "svm": fit_one_class(scaled(scaler, clean), self.nu)}

    def score(self, parameters: Parameters, evidence: Tensor) -> Tensor:
        return novelty(parameters["svm"], scaled(parameters, evidence))
