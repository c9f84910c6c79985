"""Erase and restore (Zuo and Zeng, ASIA CCS 2021)."""

from dataclasses import dataclass

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.detectors.base import Detector, Reference, State
from guard.detectors.registry import register
from guard.parts.doubt import log_odds
from guard.parts.kernels import SupportVectors
from guard.parts.looks import fall
from guard.parts.squeezers import blurred
from guard.run import Run
from guard.specs import require_range

_TILE = 32


@register
@dataclass(frozen=True)
class EraseAndRestore(Detector):
    """A support vector machine on how the logits move when random pixels are erased and filled in from around them.

    Options:
        copies: How many times. The paper takes 11.
        share: Of the pixels erased in each.
    """

    copies: int = 2
    share: float = 0.15
    name = "erase_restore"
    head = SupportVectors()
    needs_images = True
    needs = "clean images, attacks"
    cost = "2 more passes"

    def __post_init__(self) -> None:
        require_range("erase_restore:copies", self.copies, 1, 32)
        require_range("erase_restore:share", self.share, 0.01, 0.6)

    def prepare(self, reference: Reference) -> State:
        return {"kept": (reference.rng.random((self.copies, _TILE, _TILE, 1)) >= self.share).astype(np.float32)}

    def evidence(self, state: State, run: Run) -> Tensor:
        masks = state["kept"]
        for axis in (1, 2):
            masks = ops.take(masks, np.arange(run.unit.shape[axis], dtype="int32") % _TILE, axis)
        restored = [
            kept * run.unit + (1 - kept) * blurred(kept * run.unit, 0.8) / (blurred(kept, 0.8) + 1e-6)
            for kept in ops.split(masks, self.copies)
        ]
        falls = ops.stack(
            [fall(run.logits, after, run.predicted) for after in ops.unstack(run.rerun(restored), self.copies)]
        )
        spread = ops.max(falls[..., :1], axis=0) - ops.min(falls[..., :1], axis=0)
        return ops.concatenate([log_odds(run.logits, run.predicted)[:, None], ops.mean(falls, axis=0), spread], axis=1)
