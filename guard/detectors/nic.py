"""Neural-network invariant checking (Ma, Liu, Tao, Lee and Zhang, NDSS 2019)."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import layer_rows
from guard.parts.gaussians import fit_components, projected
from guard.parts.kernels import MOST_ROWS, OneClass, fit_one_class, novelty
from guard.parts.networks import apply_layer, fit_probe
from guard.run import Run
from guard.specs import require_range

_WIDEST = 4096


@register
@dataclass(frozen=True)
class InvariantChecking(Detector):
    """One-class RBF machines learn two invariants of clean inputs: each layer's values, and, for each pair of
    consecutive layers, the classes that softmax probes read from them. A last one-class machine joins them all.

    The probes are trained on labels and stored. The review's code redraws them at random for each attack.

    Options:
        components: Principal components kept of each layer. The paper keeps 5,000.
        gamma: Of the layers' machines. 0 sets it from the data; the review takes 1.
        every_layer: Read all layers, as the paper does, not only the chosen ones.
    """

    components: int = 128
    gamma: float = 0.0
    every_layer: bool = False
    name = "nic"
    head = OneClass(nu=0.1)
    needs_layers = True
    most_rows = MOST_ROWS
    needs = "clean data, several of each class; labels help"
    cost = "a projection, a probe and two small SVMs for each layer"

    def __post_init__(self) -> None:
        require_range("nic:components", self.components, 1, 5000)
        require_range("nic:gamma", self.gamma, 0, 1e6)

    def prepare(self, reference: Reference) -> State:
        reference.learnable(self.name, MOST_ROWS)
        return {"layers": reference.subject.anatomy.layers(every=self.every_layer)}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {name: layer_rows(run, name, _WIDEST) for name in state["layers"]}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        usable = reference.learnable(self.name, MOST_ROWS)
        fits, readings = [], []
        for name in state["layers"]:
            components = fit_components(rows[name], self.components, reference.rng)
            values = projected(components, rows[name])
            probe, unseen = fit_probe(values[usable], reference.labels[usable])
            fits.append({"components": components, "values": fit_one_class(values, 0.01, self.gamma), "probe": probe})
            readings.append(unseen)
        return {**state, "fits": fits, "pairs": [fit_one_class(np.hstack(pair), 0.1) for pair in pairwise(readings)]}

    def evidence(self, state: State, run: Run) -> Tensor:
        columns, readings = [], []
        for fit, rows in zip(state["fits"], self.collect(state, run).values(), strict=True):
            values = projected(fit["components"], rows)
            columns.append(novelty(fit["values"], values))
            readings.append(ops.softmax(apply_layer(fit["probe"], values)))
        pairs = zip(state["pairs"], pairwise(readings), strict=True)
        return ops.stack([*columns, *(novelty(svm, ops.concatenate(pair, axis=1)) for svm, pair in pairs)], axis=1)
