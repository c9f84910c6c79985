"""Heads that are small dense networks."""

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.parts.gaussians import log_mean_square, projected, whitener
from guard.parts.heads import HARMLESS, Head, Lessons, Parameters, bounded_iterations, fit_scaler, scaled
from guard.parts.networks import apply_layer

_MEMBERS, _UNITS, _STEPS = 3, 48, 1500
_FLOOR_SLOPE, _HARMLESS_WEIGHT = 0.2, 4


class Network(Head):
    """The mean log-odds of a few networks with one hidden layer."""

    supervised = True

    def fit(self, lessons: Lessons) -> Parameters:
        from sklearn.neural_network import MLPClassifier

        scaler = fit_scaler(lessons.evidence, least_spread=0.05)  # Evidence is in logs or logits.
        rows, batch = scaled(scaler, lessons.evidence), min(256, len(lessons.evidence))
        members = []
        for _ in range(_MEMBERS):
            epochs = int(np.clip(_STEPS * batch / len(rows), 20, 100))
            member = MLPClassifier(
                (_UNITS,),
                alpha=0.5,
                batch_size=batch,
                learning_rate_init=0.003,
                max_iter=epochs,
                random_state=lessons.seed(),
            )
            with bounded_iterations():
                members.append(member.fit(rows, lessons.hostile, sample_weight=lessons.weights))
        # Side by side, the members are one wider network.
        hidden = {
            "kernel": np.hstack([m.coefs_[0] for m in members]),
            "bias": np.hstack([m.intercepts_[0] for m in members]),
        }
        kernel, bias = np.vstack([m.coefs_[1] for m in members]), sum(m.intercepts_[1] for m in members)
        return {**scaler, "hidden": hidden, "out": {"kernel": kernel / _MEMBERS, "bias": bias / _MEMBERS}}

    def score(self, parameters: Parameters, evidence: Tensor) -> Tensor:
        return _odds(parameters, scaled(parameters, evidence))


class Perceptron(Network):
    """The default's head: the larger of the log-odds and an outlier score, which gets a tenth of any budget.

    Harmless changes lie a little nearer to attacks than pristine inputs do, and can draw most false alarms. Where all
    attacks stand far apart, a floor between the two gives the budget to the inputs whose first column is lowest.
    Elsewhere the network learns again, with more weight on harmless changes.
    """

    def fit(self, lessons: Lessons) -> Parameters:
        fitted, odds = self._learnt(lessons)
        if _harmless_alarms(lessons, odds) > 0.12 and _floor(lessons, odds) is None:
            copies = np.where(lessons.kinds == HARMLESS, _HARMLESS_WEIGHT, 1)
            lessons = lessons.of_rows(np.repeat(np.arange(len(copies)), copies))
            fitted, odds = self._learnt(lessons)
        rows = scaled(fitted, lessons.evidence)
        benign = rows[~lessons.hostile]
        usual = {"centre": benign.mean(axis=0), "axes": whitener(benign - benign.mean(axis=0))}
        near, far = np.quantile(np.log((projected(usual, benign) ** 2).mean(axis=1) + 1e-6), [0.995, 0.999])
        low, high = np.quantile(odds[lessons.pristine], [0.95, 0.99])
        slope = max(high - low, 1) / max(far - near, 0.25)
        if _harmless_alarms(lessons, odds) > 0.07 and (floor := _floor(lessons, odds)) is not None:
            low, fitted["floor"] = floor, float(floor + _FLOOR_SLOPE * np.quantile(rows[lessons.pristine, 0], 0.05))
        return {**fitted, "usual": usual, "slope": float(slope), "offset": float(low - slope * near)}

    def _learnt(self, lessons: Lessons) -> tuple[Parameters, np.ndarray]:
        fitted = super().fit(lessons)
        return fitted, Network().evaluate(fitted, lessons.evidence)

    def score(self, parameters: Parameters, evidence: Tensor) -> Tensor:
        rows = scaled(parameters, evidence)
        outlying = log_mean_square(projected(parameters["usual"], rows))
        score = ops.maximum(_odds(parameters, rows), parameters["slope"] * outlying + parameters["offset"])
        return ops.maximum(score, parameters["floor"] - _FLOOR_SLOPE * rows[:, 0]) if "floor" in parameters else score


def _harmless_alarms(lessons: Lessons, odds: np.ndarray) -> float:
    """The share of harmless changes that a 5% budget would reject."""
    harmless = odds[lessons.kinds == HARMLESS]
    return np.count_nonzero(harmless > np.quantile(odds[lessons.pristine], 0.95)) / max(1, len(harmless))


def _floor(lessons: Lessons, odds: np.ndarray) -> float | None:
    """The highest useful level that is under every family of attacks, if it is over the 5% threshold."""
    families = [odds[lessons.kinds == kind] for kind in np.unique(lessons.kinds[lessons.hostile])]
    level = min(np.quantile(odds[lessons.kinds == HARMLESS], 0.99), *(np.quantile(each, 0.01) for each in families))
    return float(level) if level > np.quantile(odds[lessons.pristine], 0.95) else None


def _odds(network: Parameters, rows: Tensor) -> Tensor:
    return apply_layer(network["out"], ops.relu(apply_layer(network["hidden"], rows)))[:, 0]
