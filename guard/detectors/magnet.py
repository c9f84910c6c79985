"""MagNet's detectors (Meng and Chen, CCS 2017)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import flattened, random_window
from guard.parts.heads import Maximum, Parameters
from guard.parts.networks import apply_layer, new_layer, train
from guard.parts.squeezers import is_two_tone
from guard.run import Run
from guard.specs import require_range

_BATCH, _CROP = 16, 32


@register
@dataclass(frozen=True)
class MagNet(Detector):
    """Two denoising autoencoders learn clean images: A with a bottleneck of half the size, and B with none.

    The evidence is the log of A's mean squared error, of B's mean absolute error, and of the Jensen-Shannon
    divergence between softmax(logits / T) on x and on A(x). The score is the largest, in standard deviations of
    clean inputs, which shares the budget between them.

    Options:
        filters: Of each hidden convolution. The paper takes 3, and trains for far longer.
        noise: Added in training. 0 takes the paper's 0.1 for two-tone images, and 0.025 for others.
        temperature: T. 0 leaves out the divergence, and its extra pass.
        steps: Training batches.
    """

    filters: int = 8
    noise: float = 0.0
    temperature: float = 10.0
    steps: int = 1000
    name = "magnet"
    head = Maximum(standardise=True)
    needs_images = True
    needs = "clean images"
    cost = "two small autoencoders and one more pass"

    def __post_init__(self) -> None:
        require_range("magnet:filters", self.filters, 1, 256)
        require_range("magnet:noise", self.noise, 0, 1)
        require_range("magnet:temperature", self.temperature, 0, 1000)
        require_range("magnet:steps", self.steps, 1, 1_000_000)

    def prepare(self, reference: Reference) -> State:
        images, rng = reference.unit, reference.rng
        noise = self.noise or (0.1 if is_two_tone(images) else 0.025)

        def autoencoder(hidden: int) -> list[Parameters]:
            widths = [images.shape[3], *[self.filters] * hidden, images.shape[3]]
            return [new_layer(rng, 3, 3, *widths[at : at + 2], gain=8) for at in range(hidden + 1)]

        def draw() -> list[np.ndarray]:
            window = random_window(images.shape, _CROP, rng)
            clean = images[rng.integers(len(images), size=_BATCH), *window]
            return [np.clip(clean + noise * rng.standard_normal(clean.shape, np.float32), 0, 1), clean]

        def loss(networks: Parameters, batch: list[Tensor]) -> Tensor:
            return sum(ops.log(ops.mean((copy - batch[1]) ** 2)) for copy in reconstructions(networks, batch[0]))

        return train(loss, {"a": autoencoder(4), "b": autoencoder(2)}, draw, self.steps, rate=0.02)

    def evidence(self, state: State, run: Run) -> Tensor:
        a, b = reconstructions(state, run.unit)
        columns = [ops.mean(flattened(a - run.unit) ** 2, axis=1), ops.mean(ops.abs(flattened(b - run.unit)), axis=1)]
        if self.temperature:
            softened = (ops.softmax(logits / self.temperature) for logits in (run.logits, run.rerun([a])[0]))
            columns.append(ops.relu(jensen_shannon(*softened)) + 1e-4)
        return ops.log(ops.stack(columns, axis=1) + 1e-9)


def reconstructions(networks: Parameters, images: Tensor) -> tuple[Tensor, Tensor]:
    def through(layers: list[Parameters], x: Tensor) -> Tensor:
        for layer in layers:
            x = ops.sigmoid(apply_layer(layer, x - 0.5))  # Centred, which sigmoids need in order to learn quickly.
        return x

    a, (height, width) = networks["a"], images.shape[1:3]
    code = through(a[1:3], ops.average_pool(through(a[:1], images), 2, 2, padding="same", data_format="channels_last"))
    enlarged = ops.take(ops.take(code, np.arange(height) // 2, axis=1), np.arange(width) // 2, axis=2)
    return through(a[3:], enlarged), through(networks["b"], images)


def jensen_shannon(p: Tensor, q: Tensor) -> Tensor:
    """In nats."""
    middle = ops.log((p + q) / 2 + 1e-30)
    return ops.sum(p * (ops.log(p + 1e-30) - middle) + q * (ops.log(q + 1e-30) - middle), axis=1) / 2
