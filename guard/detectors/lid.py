"""Local intrinsic dimensionality (Ma et al., ICLR 2018)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import layer_rows, squared_distances
from guard.parts.heads import Regression
from guard.run import Run
from guard.specs import require_range

_WIDEST = 8192


@register
@dataclass(frozen=True)
class IntrinsicDimension(Detector):
    """Logistic regression on each layer's log LID, where LID = -k / sum_i ln(r_i / r_k) and r_1..r_k are the
    distances to the k nearest of a fixed bank of clean activations.

    The bank holds no input that is ever scored, so no neighbour is dropped.

    Options:
        k, bank: The paper takes 20 or 30 of 100.
        every_layer: Read all layers, as the paper does, not only the chosen ones.
    """

    k: int = 20
    bank: int = 100
    every_layer: bool = False
    name = "lid"
    head = Regression()
    needs_layers = True
    needs = "clean data, attacks"
    cost = "100 distances for each layer"

    def __post_init__(self) -> None:
        require_range("lid:bank", self.bank, 3, 2000)
        require_range("lid:k", self.k, 2, self.bank)

    @property
    def most_rows(self) -> int:
        return self.bank

    def prepare(self, reference: Reference) -> State:
        return {"layers": reference.subject.anatomy.layers(every=self.every_layer)}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {name: layer_rows(run, name, _WIDEST) for name in state["layers"]}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        centres = {name: bank.mean(axis=0) for name, bank in rows.items()}
        return {**state, "centres": centres, "banks": {name: rows[name] - centres[name] for name in rows}}

    def evidence(self, state: State, run: Run) -> Tensor:
        columns = [
            intrinsic_dimension(nearest_distances(rows - state["centres"][name], state["banks"][name], self.k))
            for name, rows in self.collect(state, run).items()
        ]
        return ops.log(ops.stack(columns, axis=1))


def nearest_distances(rows: Tensor, bank: Tensor, k: int) -> Tensor:
    """Rising, and never zero."""
    return ops.sqrt(1e-12 - ops.top_k(-squared_distances(rows, bank), min(k, bank.shape[0]))[0])


def intrinsic_dimension(distances: Tensor) -> Tensor:
    # The floor keeps the estimate finite where all distances are equal.
    return 1 / ops.maximum(-ops.mean(ops.log(distances / distances[:, -1:]), axis=1), 1e-3)
