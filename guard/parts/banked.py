"""What the detectors that compare an input with its nearest clean neighbours have in common."""

import numpy as np

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.parts.features import is_marked, layer_rows
from guard.parts.neighbours import distances_to, fit_bank
from guard.run import Run

_WIDEST = 2048


class Banked(Detector):
    """Keeps a labelled bank of each of the last three chosen layers."""

    needs_layers = True
    most_rows = 2000
    cost = "distances to up to 2,000 stored rows in each of three layers"

    def prepare(self, reference: Reference) -> State:
        return {"layers": reference.subject.anatomy.chosen[-3:]}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {name: layer_rows(run, name, _WIDEST) for name in state["layers"]}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        return {
            **state,
            "banks": [fit_bank(rows[name], reference.rng) for name in state["layers"]],
            "labels": reference.labels[: self.most_rows].astype(np.int32),
        }

    def distances(self, state: State, run: Run) -> list[Tensor]:
        """For each layer, (rows, bank)."""
        rows = Banked.collect(self, state, run)
        return [distances_to(bank, rows[name]) for bank, name in zip(state["banks"], state["layers"], strict=True)]

    def classmates(self, state: State, run: Run) -> Tensor:
        """1 for each banked row that has the input's predicted class, and 0 for the others."""
        return is_marked(state["labels"], run.predicted)
