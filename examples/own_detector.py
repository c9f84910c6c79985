"""A detector of your own: guard calibrate MODEL DATA -o FILE --import own_detector.py --detectors fusion,edges"""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard import Detector, register
from guard.backend import Tensor
from guard.detectors.base import Reference, State
from guard.run import Run


@register
@dataclass(frozen=True)
class Edges(Detector):
    """How far an image's roughness is from that of clean images."""

    gap: int = 1  # An option: edges:gap=2
    name = "edges"
    needs_images = True
    cost = "one subtraction"

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        steps = run.unit[:, self.gap :] - run.unit[:, : -self.gap]
        return {"roughness": ops.mean(ops.log(ops.abs(steps) + 0.01), axis=(1, 2, 3))}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        return {"usual": float(np.median(rows["roughness"]))}

    def evidence(self, state: State, run: Run) -> Tensor:
        return ops.abs(self.collect(state, run)["roughness"] - state["usual"])[:, None]
