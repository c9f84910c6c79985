"""Monte Carlo dropout with fixed masks. Only dropout is sampled: normalisation stays in inference mode."""

import numpy as np
from keras import ops

from guard.backend import Tensor
from guard.hooks import Site, walk
from guard.parts.heads import Parameters
from guard.run import Run, Subject


def plan_dropout(
    subject: Subject, sample: list[np.ndarray], samples: int, rng: np.random.Generator, rate: float = 0
) -> Parameters | None:
    """None for a model with no dropout. The caller must tap the plan's `first` layer.

    With a `rate`, the units of the last three chosen layers are dropped instead, which suits any model.
    """
    names = list(_rates(subject, rate))
    if not names:
        return None
    plan = {"first": names[0], "samples": samples, "seed": int(rng.integers(2**31)), "resumes": True, "rate": rate}

    def sampled(plan: Parameters) -> np.ndarray:
        function = subject.compile(lambda weights, flat: sampled_logits(plan, subject.run(weights, flat, names[:1])))
        return function([part[:2] for part in sample])

    try:  # A connection that bypasses the first dropout layer makes it impossible to resume there.
        sampled(plan)
    except Exception:
        return {**plan, "resumes": False}
    return plan


def _rates(subject: Subject, rate: float) -> dict[str, float]:
    own = {tap.name: tap.dropout for tap in subject.anatomy.taps if tap.dropout}
    return dict.fromkeys(subject.anatomy.chosen[-3:], rate) if rate else own


def sampled_logits(plan: Parameters, run: Run) -> Tensor:
    """(rows, samples, classes), from one batch. Every row meets the same masks, whatever its companions."""
    subject, samples = run.subject, plan["samples"]
    rates = _rates(subject, plan.get("rate", 0))
    taps = {tap.site: tap for tap in subject.anatomy.taps if tap.name in rates}
    layers = [layer for _, layer in walk(subject.model)]
    masks = np.random.RandomState(plan["seed"])  # Unlike a Generator's, this stream is fixed for all NumPy releases.

    def drop(site: Site, output: Tensor) -> Tensor:
        if site not in taps:
            return output
        tap = taps[site]
        if plan["resumes"] and tap.name == plan["first"]:
            # Reading the main pass here leaves the layers before it unused, so the compiler prunes them.
            earlier = ops.moveaxis(run.layers[tap.name], -1, 1) if tap.channels_first else run.layers[tap.name]
            output = ops.concatenate([ops.cast(earlier, output.dtype)] * samples)
        shape = tuple(output.shape[1:])
        shared = (getattr(layers[tap.layer], "noise_shape", None) or (None,) * (len(shape) + 1))[-len(shape) :]
        sizes = [1 if told == 1 else size for told, size in zip(shared, shape, strict=True)]
        kept = (masks.random_sample((samples, 1, *sizes)) >= rates[tap.name]) / np.float32(1 - rates[tap.name])
        masked = ops.reshape(output, (samples, -1, *shape)) * ops.cast(kept.astype(np.float32), output.dtype)
        return ops.reshape(masked, (-1, *shape))

    inputs = run.inputs if plan["resumes"] else [ops.concatenate([part] * samples) for part in run.inputs]
    logits = subject.run(run.weights, inputs, edit=drop).logits
    return ops.transpose(ops.reshape(logits, (samples, -1, subject.anatomy.classes)), (1, 0, 2))
