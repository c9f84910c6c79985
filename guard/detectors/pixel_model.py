"""Likelihood under a pixel model, as in PixelDefend (Song, Kim, Nowozin, Ermon and Kushman, ICLR 2018)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.features import flattened, random_window
from guard.parts.heads import Parameters
from guard.parts.networks import apply_layer, new_layer, train
from guard.run import Run
from guard.specs import require_range

_SIDE, _UNITS, _BATCH, _CROP = 5, 32, 16, 24
_EARLIER = (np.arange(_SIDE**2) < _SIDE**2 // 2).reshape(_SIDE, _SIDE, 1, 1).astype(np.float32)


@register
@dataclass(frozen=True)
class PixelModel(Detector):
    """Nats for each value, under a small network that predicts a pixel from those above it and to its left.

    Each value has a discretised logistic distribution, whose mean also depends on the pixel's earlier channels.

    Options:
        steps: Training batches.
    """

    steps: int = 1500
    name = "pixel_model"
    needs_images = True
    needs = "clean images"
    cost = "one small network"

    def __post_init__(self) -> None:
        require_range("pixel_model:steps", self.steps, 1, 1_000_000)

    def prepare(self, reference: Reference) -> State:
        images, rng, channels = reference.unit, reference.rng, reference.unit.shape[3]
        initial = {
            "context": new_layer(rng, _SIDE, _SIDE, channels, _UNITS),
            "hidden": new_layer(rng, _UNITS, _UNITS),
            "out": new_layer(rng, _UNITS, 2 * channels, gain=0.01),
            "linear": new_layer(rng, _SIDE, _SIDE, channels, channels, gain=0),
            "colours": np.zeros((channels, channels), np.float32),
        }

        def draw() -> list[np.ndarray]:
            return [images[rng.integers(len(images), size=_BATCH), *random_window(images.shape, _CROP, rng)]]

        return train(lambda network, batch: ops.mean(_nats(network, batch[0])), initial, draw, self.steps, rate=0.01)

    def evidence(self, state: State, run: Run) -> Tensor:
        return ops.mean(flattened(_nats(state, run.unit)), axis=1, keepdims=True)


def _nats(network: Parameters, images: Tensor) -> Tensor:
    channels, mask = images.shape[3], ops.array(_EARLIER)
    left = ops.pad(images, ((0, 0), (0, 0), (1, 0), (0, 0)))[:, :, :-1]

    def from_earlier(layer: Parameters) -> Tensor:
        # Filters that sum to zero read differences between pixels, which is where the information is.
        kernel = (layer["kernel"] - ops.sum(layer["kernel"] * mask, axis=(0, 1)) / ops.sum(mask)) * mask
        return apply_layer({**layer, "kernel": kernel}, images)

    context = ops.relu(8 * from_earlier(network["context"]) + ops.mean(left, axis=3, keepdims=True))
    out = apply_layer(network["out"], ops.relu(apply_layer(network["hidden"], ops.log1p(context))))
    error = images - left - from_earlier(network["linear"]) - 0.1 * out[..., :channels]
    error = error - ops.matmul(error, ops.triu(network["colours"], 1))
    sharpness = ops.exp(3 + ops.clip(out[..., channels:], -4, 4))
    high, low = (error + 0.5 / 255) * sharpness, (error - 0.5 / 255) * sharpness
    return -(ops.log_sigmoid(high) + ops.log_sigmoid(-low) + ops.log(-ops.expm1(-sharpness / 255)))
