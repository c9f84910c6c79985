"""A second head on graph-regularised features (Pertigkiozoglou and Maragos, 2018)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor, to_numpy, to_tensors
from guard.detectors.base import Reference, State
from guard.detectors.registry import register
from guard.parts.banked import Banked
from guard.parts.features import is_marked, margin
from guard.parts.gaussians import projected
from guard.parts.neighbours import distances_to, top_shares
from guard.parts.networks import apply_layer, fit_probe
from guard.run import Run

_NEIGHBOURS = 10


@register
@dataclass(frozen=True)
class RegularisedFeatures(Banked):
    """The last layer is pulled halfway to its nearest clean neighbours, and a new softmax layer reads the result.

    The score is minus that layer's margin for the model's class: above zero, the two disagree.
    """

    name = "regularised"
    needs = "clean data, several of each class; labels help"
    cost = "distances to up to 2,000 stored rows"

    def prepare(self, reference: Reference) -> State:
        reference.learnable(self.name, self.most_rows)
        return {"layers": reference.subject.anatomy.chosen[-1:]}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        state, usable = super().fit(state, rows, reference), reference.learnable(self.name, self.most_rows)
        smoothed = to_numpy(_smoothed(*to_tensors([state["banks"][0], rows[state["layers"][0]][usable]])))
        labels = state["labels"][usable]
        return {**state, "probe": fit_probe(smoothed, labels)[0], "classes": np.unique(labels)}

    def evidence(self, state: State, run: Run) -> Tensor:
        logits = apply_layer(state["probe"], _smoothed(state["banks"][0], *self.collect(state, run).values()))
        return -margin(logits, is_marked(state["classes"], run.predicted))[:, None]


def _smoothed(bank: State, rows: Tensor) -> Tensor:
    return (projected(bank, rows) + ops.matmul(top_shares(-distances_to(bank, rows), _NEIGHBOURS), bank["rows"])) / 2
