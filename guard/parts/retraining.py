"""A tuned copy of the model, kept as plain weights. The user's model is only read."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from keras import ops

from guard.backend import Tensor, to_numpy, to_tensors
from guard.parts.heads import Parameters
from guard.parts.networks import train
from guard.run import Run, Subject

BATCH = 16
MOST_WEIGHTS = 50_000_000


def why_not_tunable(subject: Subject) -> str | None:
    count = sum(math.prod(subject.weights[at].shape) for at in _tunable(subject))
    if not count or not subject.anatomy.chosen:
        return "it retrains a copy of the model, which has no hidden layers or no trainable weights"
    return (
        f"it stores a copy of the model, and this one has over {MOST_WEIGHTS:,} weights"
        if count > MOST_WEIGHTS
        else None
    )


def tuned_copy(
    subject: Subject,
    loss: Callable[[Run, Parameters, list[Tensor]], Tensor],
    draw: Callable[[], list[np.ndarray]],
    steps: int,
    layers: Collection[str] = (),
    extra: Parameters | None = None,
) -> Parameters:
    """Minimise `loss(run, extra, targets)`. `draw` gives model inputs, then targets. Normalisation stays fixed.

    Each weight moves in proportion to its tensor's size, so that one rate suits any model.
    """
    places, count = _tunable(subject), len(subject.inputs.fields)
    starts = [ops.cast(subject.weights[at], "float32") for at in places]
    gains = [0.1 * float(np.sqrt(np.mean(np.square(to_numpy(start))))) + 1e-4 for start in starts]

    def moved(changes: list[Any]) -> list[Any]:
        return [gain * change + start for start, gain, change in zip(starts, gains, changes, strict=True)]

    def objective(current: Parameters, batch: list[Tensor]) -> Tensor:
        copy = {"places": places, "weights": moved(current["changes"])}
        run = subject.run(_replaced(subject.weights, copy), batch[:count], layers)
        return loss(run, current["extra"], batch[count:])

    initial = {"changes": [np.zeros(start.shape, np.float32) for start in starts], "extra": extra or {}}
    found = train(objective, initial, draw, steps, rate=0.03)
    return {"places": places, "weights": to_numpy(moved(to_tensors(found["changes"]))), "extra": found["extra"]}


def run_copy(copy: Parameters, run: Run, layers: Collection[str] = ()) -> Run:
    return run.subject.run(_replaced(run.weights, copy), run.inputs, layers)


def _replaced(weights: list[Tensor], copy: Parameters) -> list[Tensor]:
    tuned = dict(zip(copy["places"], copy["weights"], strict=True))
    return [ops.cast(tuned[at], weight.dtype) if at in tuned else weight for at, weight in enumerate(weights)]


def _tunable(subject: Subject) -> list[int]:
    return [at for at, each in enumerate(subject.model.variables) if each.trainable and "float" in each.dtype]
