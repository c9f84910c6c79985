"""A head for evidence that is a map: a small convolutional classifier."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.parts.features import channel_summary
from guard.parts.heads import Head, Lessons, Parameters, fit_channel_scaler, scaled
from guard.parts.networks import apply_layer, new_layer, train

_HALF_BATCH, _FILTERS = 16, (16, 32, 32)


@dataclass(frozen=True)
class Convolutions(Head):
    """Three convolutions, pooling and a dense layer, on evidence shaped (rows, height, width, channels)."""

    steps: int = 1000
    supervised = True

    def fit(self, lessons: Lessons) -> Parameters:
        maps, rng = lessons.evidence, lessons.rng
        scaler, window = fit_channel_scaler(maps[:1000]), [min(3, size) for size in maps.shape[1:3]]
        layers = [new_layer(rng, *window, *pair) for pair in pairwise((maps.shape[3], *_FILTERS))]
        if maps.shape[1] > 1:  # Filters that ignore flat regions start out able to see faint texture.
            layers[0]["kernel"][..., ::2] -= layers[0]["kernel"][..., ::2].mean(axis=(0, 1))
            layers[0]["kernel"][..., ::2] *= 4
        kinds = [np.flatnonzero(lessons.hostile), np.flatnonzero(~lessons.hostile)]
        targets = np.repeat(np.array([1, 0], np.float32), _HALF_BATCH)

        def draw() -> list[np.ndarray]:
            return [scaled(scaler, maps[np.concatenate([rng.choice(rows, _HALF_BATCH) for rows in kinds])]), targets]

        def loss(network: Parameters, batch: list[Tensor]) -> Tensor:
            return ops.mean(ops.binary_crossentropy(batch[1], _odds(network, batch[0]), from_logits=True))

        initial = {"layers": layers, "out": new_layer(rng, 2 * _FILTERS[-1], 1, gain=0.1)}
        return {**scaler, **train(loss, initial, draw, self.steps, rate=0.005)}

    def score(self, parameters: Parameters, evidence: Tensor) -> Tensor:
        return _odds(parameters, scaled(parameters, evidence))


def _odds(network: Parameters, x: Tensor) -> Tensor:
    for layer in network["layers"]:
        x = ops.relu(apply_layer(layer, x))
        x = ops.average_pool(x, 2, 2, data_format="channels_last") if min(x.shape[1:3]) > 4 else x
    return apply_layer(network["out"], channel_summary(x))[:, 0]
