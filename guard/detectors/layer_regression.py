"""Layer Regression (Mumcu and Yilmaz, 2025)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import layer_rows
from guard.parts.gaussians import log_mean_square, projected
from guard.parts.heads import Parameters
from guard.parts.neighbours import fit_bank
from guard.parts.networks import apply_layer, new_layer, train
from guard.run import Run, Subject
from guard.specs import require_range

_WIDEST, _UNITS, _BATCH = 2048, 256, 64


@register
@dataclass(frozen=True)
class LayerRegression(Detector):
    """A network predicts the last layer from the earlier half of the layers. The score is its log squared error.

    An attack changes late layers far more than early ones.

    Options:
        steps: Training batches.
    """

    steps: int = 600
    name = "layer_regression"
    needs_layers = True
    cost = "one small network"

    def __post_init__(self) -> None:
        require_range("layer_regression:steps", self.steps, 1, 1_000_000)

    def refusal(self, subject: Subject) -> str | None:
        return "it needs two hidden layers" if len(subject.anatomy.chosen) < 2 else None

    def prepare(self, reference: Reference) -> State:
        chosen = reference.subject.anatomy.chosen
        return {"layers": [*chosen[: (len(chosen) + 1) // 2], chosen[-1]]}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {name: layer_rows(run, name, _WIDEST) for name in state["layers"]}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        rng, spaces = reference.rng, [fit_bank(rows[name], reference.rng) for name in state["layers"]]
        *early, last = (space.pop("rows") for space in spaces)
        x = np.hstack(early)
        initial = {
            "hidden": new_layer(rng, x.shape[1], _UNITS, gain=20),
            "out": new_layer(rng, _UNITS, last.shape[1], gain=0.01),
        }

        def draw() -> list[np.ndarray]:
            picks = rng.integers(len(x), size=_BATCH)
            return [x[picks] + 0.5 * x.std() * rng.standard_normal((_BATCH, x.shape[1]), np.float32), last[picks]]

        network = train(
            lambda net, batch: ops.mean(ops.sum(_error(net, *batch) ** 2, 1)), initial, draw, self.steps, 0.005
        )
        return {**state, "spaces": spaces, "network": network}

    def evidence(self, state: State, run: Run) -> Tensor:
        *early, last = (
            projected(*pair) for pair in zip(state["spaces"], self.collect(state, run).values(), strict=True)
        )
        return log_mean_square(_error(state["network"], ops.concatenate(early, axis=1), last))[:, None]


def _error(network: Parameters, early: Tensor, last: Tensor) -> Tensor:
    return apply_layer(network["out"], ops.relu(apply_layer(network["hidden"], early))) - last
