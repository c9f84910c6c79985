"""A tiny network that learns what this model's attacks look like up close, as steganalysis does.

It reads how strongly each of a few learnt filters responds in each small region. Attacks are scarce, so their
changes are transplanted onto other images, which also stops the network from learning the images themselves.
"""

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.inputs import levels_of
from guard.parts.features import channel_summary, random_window
from guard.parts.harmless import changed_at_random
from guard.parts.heads import Parameters
from guard.parts.networks import apply_layer, new_layer, train
from guard.parts.patches import patch_covariance, stride_for, whitening_filters

_SIDE, _FILTERS, _REGION, _HIDDEN = 5, 32, 4, 32
_HALF_BATCH, _CROP = 32, 24


def fit_texture(images: np.ndarray, sources: np.ndarray, attacked: np.ndarray, rng: np.random.Generator) -> Parameters:
    """`images` are in unit space. `sources` and what attacks made of them are 8-bit, to spare memory."""
    stride = stride_for(images.shape)
    steps = int(np.clip(6 * len(images) * np.sqrt(images[0].size / 3072), 300, 6000))
    hostile, benign = _training_pools(images, sources, attacked, 5 * steps // 2, 32 * stride, rng)
    # Learning mixtures of whitened components converges far sooner than learning pixel weights.
    basis = whitening_filters(patch_covariance(images, _SIDE, rng), _SIDE)
    first = np.linspace(0, basis.shape[3] - 1, min(_FILTERS, basis.shape[3])).astype(int)
    initial = {
        "mix": np.eye(basis.shape[3], dtype=np.float32)[:, first],
        "local": new_layer(rng, len(first), _HIDDEN),
        "hidden": new_layer(rng, 2 * _HIDDEN, _HIDDEN),
        "out": new_layer(rng, _HIDDEN, 1),
    }
    targets = np.repeat(np.array([1, 0], np.float32), _HALF_BATCH)

    def draw() -> list[np.ndarray]:
        window = random_window(hostile.shape, _CROP * stride, rng)
        halves = [pool[rng.integers(len(pool), size=_HALF_BATCH), *window] for pool in (hostile, benign)]
        return [np.concatenate(halves) / np.float32(255), targets]

    def loss(network: Parameters, batch: list[Tensor]) -> Tensor:
        whole = {**network, "filters": ops.matmul(ops.array(basis), network["mix"]), "stride": stride}
        return ops.mean(ops.binary_crossentropy(batch[1], texture_odds(whole, batch[0]), from_logits=True))

    network = train(loss, initial, draw, steps, rate=0.02)
    return {"filters": basis @ network.pop("mix"), "stride": stride, **network}


def texture_odds(network: Parameters, images: Tensor) -> Tensor:
    """The log-odds that each image carries an attack's texture."""
    responses = ops.abs(ops.conv(images, network["filters"], network["stride"], data_format="channels_last"))
    region = tuple(min(_REGION, size) for size in responses.shape[1:3])
    strengths = ops.log(ops.average_pool(responses, region, region, data_format="channels_last") + 0.05) + 1
    summary = channel_summary(ops.relu(apply_layer(network["local"], strengths)))
    return apply_layer(network["out"], ops.relu(apply_layer(network["hidden"], summary)))[:, 0]


def _training_pools(
    images: np.ndarray, sources: np.ndarray, attacked: np.ndarray, count: int, side: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """8-bit crops, hostile and benign. Both kinds go through harmless changes."""

    def batch(size: int) -> list[np.ndarray]:
        window = random_window(images.shape, side, rng)
        picks, transplanted = rng.integers(len(attacked), size=size), rng.random((size, 1, 1, 1)) < 0.7
        before, after = (levels[picks, *window] / np.float32(255) for levels in (sources, attacked))
        hosts = np.where(transplanted, images[rng.integers(len(images), size=size), *window], before)
        # Dithered, so that a change of less than half a level survives rounding in part.
        added = (after - before) * rng.uniform(0.6, 1.2, (size, 1, 1, 1)) + rng.uniform(-0.5, 0.5, hosts.shape) / 255
        pools = [levels_of(hosts + added), levels_of(images[rng.integers(len(images), size=size), *window])]
        for pool, share in zip(pools, (0.3, 0.65), strict=True):
            changed = slice(int(share * size))
            pool[changed] = levels_of(changed_at_random(pool[changed] / np.float32(255), rng))
        return pools

    hostile, benign = np.empty((2, count // 100 * 100, *images[0, :side, :side].shape), np.uint8)
    for at in range(0, len(hostile), 100):
        hostile[at : at + 100], benign[at : at + 100] = batch(100)
    return hostile, benign
