"""SpectralDefense (Harder, Pfreundt, Keuper and Keuper, IJCNN 2021)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, State
from guard.detectors.registry import register
from guard.parts.features import flattened, on_grid
from guard.parts.heads import Regression
from guard.run import Run

_BANDS = 8


@register
@dataclass(frozen=True)
class Spectral(Detector):
    """Logistic regression on the log Fourier magnitudes of the image, averaged over 8x8 bands.

    The channels' mean and their differences from it are transformed apart: natural images have little fine colour.
    """

    name = "spectral"
    head = Regression()
    needs_images = True
    needs = "clean images, attacks"
    cost = "one Fourier transform"

    def evidence(self, state: State, run: Run) -> Tensor:
        gray, channels = ops.mean(run.unit, axis=3, keepdims=True), run.unit.shape[3]
        planes = ops.transpose(
            ops.concatenate([gray, run.unit[..., 1:] - gray], axis=3) if channels > 1 else gray, (0, 3, 1, 2)
        )
        # As matrix products, the transform runs on every backend and exports.
        (down_cos, down_sin), (across_cos, across_sin) = (_waves(size) for size in planes.shape[2:])
        cos, sin = ops.matmul(planes, across_cos), ops.matmul(planes, across_sin)
        parts = [ops.einsum("nchw,hk->nkwc", across, down) for across in (cos, sin) for down in (down_cos, down_sin)]
        power = ops.log(sum(part * part for part in parts) + 1e-6)
        return flattened(on_grid(power, (_BANDS, _BANDS, channels), _BANDS**2 * channels))


def _waves(size: int) -> list[Tensor]:
    angles = 2 * np.pi * np.outer(np.arange(size), np.arange(1, size // 2 + 1)) / size
    return [ops.array(wave(angles) / np.sqrt(size), "float32") for wave in (np.cos, np.sin)]
