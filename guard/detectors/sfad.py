"""Selective and feature-based adversarial detection (Aldahdooh, Hamidouche and Deforges, 2021)."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import flattened, layer_map, margin
from guard.parts.heads import Maximum, Parameters, fit_channel_scaler, scaled
from guard.parts.networks import apply_layer, new_layer, train
from guard.run import Run
from guard.specs import require_range

_WIDEST, _BATCH = 4096, 64


@register
@dataclass(frozen=True)
class SelectiveFeatures(Detector):
    """A selective classifier on each of the last three chosen layers, and a fourth on their softmax outputs.

    Each of the three passes its layer through two branches (a residual autoencoder, then smoothing; one branch
    trains with noise) and a bottleneck, to class logits p, auxiliary logits and a gate g. The loss is
    (mean(g CE(p)) + 32 max(0, coverage - mean g)^2 + mean CE(auxiliary)) / 2.

    The evidence is the four gates' logits and the fourth classifier's margin for the model's class, which is low
    when it is unsure and negative when it disagrees. The score is the lowest, in standard deviations of clean inputs.
    Inputs are standardised in place of batch normalisation, and Adam replaces SGD.

    Options:
        width: Of the bottleneck. The paper takes 1024, and trains on the whole training set.
        coverage: The share of inputs that each gate should pass.
        noise, steps: The noisy branch's noise, and the training batches.
    """

    width: int = 64
    coverage: float = 0.9
    noise: float = 0.3
    steps: int = 300
    name = "sfad"
    head = Maximum(standardise=True)
    needs_layers = True
    needs = "clean data, several of each class; labels help"
    cost = "four small networks"

    def __post_init__(self) -> None:
        require_range("sfad:width", self.width, 16, 4096)
        require_range("sfad:coverage", self.coverage, 0.1, 1)
        require_range("sfad:noise", self.noise, 0, 10)
        require_range("sfad:steps", self.steps, 1, 1_000_000)

    def prepare(self, reference: Reference) -> State:
        reference.learnable(self.name)
        return {"layers": reference.subject.anatomy.chosen[-3:]}

    def collect(self, state: State, run: Run) -> dict[str, Tensor]:
        return {name: layer_map(run, name, _WIDEST) for name in state["layers"]}

    def fit(self, state: State, rows: dict[str, np.ndarray], reference: Reference) -> State:
        rng, classes = reference.rng, reference.subject.anatomy.classes
        scalers = [fit_channel_scaler(rows[name]) for name in state["layers"]]
        maps = [scaled(scaler, rows[name]) for scaler, name in zip(scalers, state["layers"], strict=True)]
        networks = {
            "layers": [_new_classifier(rng, x.shape[1:], self.width, classes) for x in maps],
            "combiner": _new_heads(rng, len(maps) * classes, 128, classes),
        }

        def draw() -> list[np.ndarray]:
            picks = rng.integers(len(reference.labels), size=_BATCH)
            clean = [x[picks] for x in maps]
            noisy = [x + self.noise * rng.standard_normal(x.shape, np.float32) for x in clean]
            return [*clean, *noisy, reference.labels[picks].astype(np.int32)]

        def loss(networks: Parameters, batch: list[Tensor]) -> Tensor:
            outputs = _classify(networks, batch[: len(maps)], batch[len(maps) : -1])
            return sum(self._selective_loss(*heads, labels=batch[-1]) for heads in outputs)

        return {**state, "scalers": scalers, "networks": train(loss, networks, draw, self.steps, rate=0.003)}

    def _selective_loss(self, logits: Tensor, auxiliary: Tensor, gate: Tensor, *, labels: Tensor) -> Tensor:
        main, side = (ops.sparse_categorical_crossentropy(labels, z, from_logits=True) for z in (logits, auxiliary))
        passed = ops.sigmoid(gate)
        return (ops.mean(passed * main) + 32 * ops.relu(self.coverage - ops.mean(passed)) ** 2 + ops.mean(side)) / 2

    def evidence(self, state: State, run: Run) -> Tensor:
        maps = [
            scaled(scaler, x) for scaler, x in zip(state["scalers"], self.collect(state, run).values(), strict=True)
        ]
        outputs = _classify(state["networks"], maps, maps)
        return -ops.stack([*(gate for _, _, gate in outputs), margin(outputs[-1][0], run.predicted)], axis=1)


def _new_classifier(rng: np.random.Generator, shape: tuple[int, ...], width: int, classes: int) -> Parameters:
    window = tuple(min(3, size) for size in shape[:2])
    channels = min(shape[2], 2 * width)
    autoencoder = [channels, *(max(4, channels // part) for part in (2, 4, 16, 4, 2)), channels]
    bottleneck = [(1, 1, 2 * channels, width), (*window, width, width // 2), (1, 1, width // 2, width // 2)]
    return {
        "entry": new_layer(rng, 1, 1, shape[2], channels, gain=1),
        "branches": [[new_layer(rng, *window, *pair, gain=1) for pair in pairwise(autoencoder)] for _ in range(2)],
        "bottleneck": [new_layer(rng, *kernel, gain=1) for kernel in bottleneck],
        "heads": _new_heads(rng, shape[0] * shape[1] * (width // 2), width, classes),
    }


def _new_heads(rng: np.random.Generator, inputs: int, width: int, classes: int) -> Parameters:
    sizes = {"hidden": (inputs, width), "main": (width, classes), "auxiliary": (width, classes)}
    return {
        name: new_layer(rng, *size, gain=1)
        for name, size in {**sizes, "gating": (width, width), "gate": (width, 1)}.items()
    }


def _units(layers: list[Parameters], x: Tensor) -> Tensor:
    for layer in layers:
        x = ops.relu(apply_layer(layer, x))
    return x


def _heads(heads: Parameters, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    hidden = _units([heads["hidden"]], x)
    gate = apply_layer(heads["gate"], _units([heads["gating"]], hidden) / 10)[:, 0]
    return apply_layer(heads["main"], hidden), apply_layer(heads["auxiliary"], hidden), gate


def _branch(layers: list[Parameters], x: Tensor) -> Tensor:
    x = ops.abs(x + apply_layer(layers[-1], _units(layers[:-1], x)))
    # Enlarging bilinearly and pooling back, as the paper does, amounts to a small blur.
    return x + ops.average_pool(x, 3, 1, "same", "channels_last") if min(x.shape[1:-1], default=1) > 1 else x


def _classify(networks: Parameters, maps: list[Tensor], noisy: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Logits, auxiliary logits and gate of each layer's classifier, and last of the combiner."""
    outputs = []
    for network, *copies in zip(networks["layers"], maps, noisy, strict=True):
        copies = [flattened(x) if tuple(x.shape[1:3]) == (1, 1) else x for x in copies]
        pairs = zip(network["branches"], copies, strict=True)
        joined = ops.concatenate([_branch(layers, apply_layer(network["entry"], x)) for layers, x in pairs], axis=-1)
        outputs.append(_heads(network["heads"], flattened(_units(network["bottleneck"], joined))))
    votes = ops.stop_gradient(ops.concatenate([ops.softmax(logits) for logits, _, _ in outputs], axis=1))
    return [*outputs, _heads(networks["combiner"], votes)]
