"""The second look: ask the model again about a slightly changed copy. Honest answers survive; crafted ones fall."""

from itertools import product

import numpy as np
from keras import ops

from guard.backend import Tensor, in_chunks, to_numpy, to_tensors
from guard.detectors.base import Reference
from guard.parts.agreement import compressed
from guard.parts.features import margin, picked
from guard.parts.heads import Parameters, bounded_iterations, fit_scaler, scaled
from guard.parts.patches import filtered, patch_covariance, wiener_filter
from guard.run import top_class

_SIDE, _TRIAL_ROWS = 5, 160


def looked_at(look: Parameters, images: Tensor) -> Tensor:
    changed = filtered(images, look["filter"], look["shift"])
    return ops.flip(changed, 2) if look["flip"] else changed


def fall(before: Tensor, after: Tensor, predicted: Tensor) -> Tensor:
    """How the logits moved between the two looks."""
    change, lead = before - after, margin(after, predicted)
    runner_up = ops.one_hot(top_class(before - 1e9 * predicted), before.shape[1], dtype="float32")
    top = ops.top_k(after, 2)[0]
    columns = [lead, compressed(lead), picked(change, predicted), picked(change, runner_up), ops.min(change, axis=1)]
    return ops.stack(
        [*columns, ops.log(ops.mean(change * change, axis=1) + 1e-3), top[:, 0], top[:, 0] - top[:, 1]], axis=1
    )


def choose_look(reference: Reference) -> Parameters:
    """A Wiener filter with a one-pixel shift. Its strength, and whether to mirror, go by trial on a few attacks.

    The exact strengths and the shift's direction are random, so that they differ between calibrations.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    subject, rng, pilot = reference.subject, reference.rng, reference.attacked()
    field, covariance = subject.inputs.field, patch_covariance(reference.unit, _SIDE, rng)
    strengths, shift = np.array([8, 40]) / 255 * rng.uniform(0.75, 1.33), int(rng.choice([-1, 1]))
    looks = [
        {"filter": wiener_filter(covariance, _SIDE, noise), "shift": shift, "flip": flip}
        for noise, flip in product(strengths, (False, True))
    ]
    attacks = rng.permutation(np.flatnonzero(pilot.fooling))[:_TRIAL_ROWS]
    if not len(attacks):
        return looks[0]
    batch = [
        np.concatenate([some[attacks], clean[:_TRIAL_ROWS]])
        for some, clean in zip(pilot.attacked, reference.sample, strict=True)
    ]
    hostile, before = np.arange(len(batch[0])) < len(attacks), subject.logits(batch)
    predicted = np.eye(before.shape[1], dtype=np.float32)[before.argmax(axis=1)]

    def logits_after(look: Parameters, some: list[np.ndarray]) -> np.ndarray:
        unit = field.to_unit(some[subject.inputs.primary])
        changed = field.as_delivered(to_numpy(looked_at(to_tensors(look), to_tensors(unit))), unit)
        return subject.logits(subject.inputs.with_primary(some, changed))

    def confusion(look: Parameters) -> float:
        after = np.concatenate([logits_after(look, some) for some in in_chunks(batch)])
        evidence = to_numpy(fall(*to_tensors([before, after, predicted])))
        rows = scaled(fit_scaler(evidence), evidence)
        with bounded_iterations():
            return log_loss(hostile, LogisticRegression().fit(rows, hostile).predict_proba(rows))

    return min(looks, key=confusion)
