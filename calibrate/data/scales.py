"""Settle the pixel scale that a model takes, from the model, the data and the model's answers."""

from collections.abc import Callable
from dataclasses import replace

import keras
import numpy as np
from scipy.special import log_softmax

from guard.errors import DataError, OptionError
from guard.hooks import walk
from guard.inputs import Field
from guard.pixels import SCALES

Answers = Callable[[np.ndarray], np.ndarray]
"""Logits for the sample, given its images as model inputs."""

_ASK = f"Pass --pixels (pixels= in Python): {', '.join(SCALES)}, or none to treat the values as plain numbers."


def settle(
    model: keras.Model, field: Field, stored: np.ndarray, given: str | None, answers: Answers, labels: np.ndarray | None
) -> str:
    """`stored` is a sample of the images: 8-bit and channels last, or floats as the model will get them."""
    candidates = [name for name, scale in SCALES.items() if len(scale.mean) in (1, (field.image_shape or [0])[-1])]
    if given is not None and given not in candidates:
        raise OptionError(f"The {given} scale is for three colour channels. These images are {field.image_shape}.")
    built_in = _scale_built_in(model, field)
    eight_bit = stored.dtype.kind in "iu"
    if eight_bit and (stored.min() < 0 or stored.max() > 255):
        raise DataError(f"Integer images must be 8-bit, but these run from {stored.min()} to {stored.max()}.")
    name = given or (built_in if eight_bit else _scale_of_floats(stored, candidates))
    if name and not eight_bit:
        _require_range(stored, name)
    if name and built_in and name != built_in:
        raise DataError(
            f"The model rescales its own input, so it takes the 0-255 scale, not {name}. Give it 8-bit images or "
            "floats from 0 to 255."
        )
    if built_in:
        return built_in
    levels = stored if eight_bit else replace(field, pixels=name).to_levels(stored)
    logits = {scale: answers(replace(field, pixels=scale).from_levels(levels)) for scale in candidates}
    if name is None:
        return _clear_winner(logits, labels)
    if rival := _contradiction(logits, name, labels, told=given is not None):
        raise DataError(
            f"The images were taken to be on the {name} scale, but the model's answers only make sense on the {rival} "
            f"scale. Pass 8-bit images with --pixels {rival}, or floats on that scale."
        )
    return name


def _scale_built_in(model: keras.Model, field: Field) -> str | None:
    if not field.dtype.startswith("float") or getattr(model, "preprocessor", None) is not None:
        return "0-255"
    for _, layer in walk(model)[1:]:
        if isinstance(layer, keras.layers.Rescaling):
            return "0-255" if np.max(layer.scale) < 0.02 else None
        if layer.trainable_weights and not isinstance(layer, keras.Model):
            break
    return None


def _scale_of_floats(stored: np.ndarray, candidates: list[str]) -> str:
    low, high = stored.min(), stored.max()
    if low >= -0.01 and high <= 1.01:
        return "0-1"
    for name in candidates:
        floor, ceiling = SCALES[name].bounds
        slack = 0.01 * (ceiling - floor)
        if floor - slack <= low and high <= ceiling + slack and high - low > 0.6 * (ceiling - floor):
            return name
    raise OptionError(f"The images run from {low:g} to {high:g}, which settles no pixel scale. {_ASK}")


def _require_range(stored: np.ndarray, name: str) -> None:
    low, high = stored.min(), stored.max()
    floor, ceiling = SCALES[name].bounds
    slack = 0.25 * (ceiling - floor)
    if (name != "0-1" and low >= 0 and high <= 1) or low < floor - slack or high > ceiling + slack:
        raise DataError(
            f"The images run from {low:g} to {high:g}, which is not the {name} scale. Float arrays go to the model "
            "as they are: rescale them, or pass 8-bit images."
        )


def _clear_winner(logits: dict[str, np.ndarray], labels: np.ndarray | None) -> str:
    if labels is not None:
        losses = {name: -log_softmax(z, axis=1)[np.arange(len(z)), labels] for name, z in logits.items()}
        best = min(losses, key=lambda name: losses[name].mean())
        gaps = [loss - losses[best] for name, loss in losses.items() if name != best]
        accurate = (logits[best].argmax(axis=1) == labels).mean() > 0.5
        if accurate and all(gap.mean() > 3 * gap.std() / np.sqrt(len(gap)) for gap in gaps):
            return best
    raise OptionError(f"The images are 8-bit, and nothing settles the scale that the model takes. {_ASK}")


def _contradiction(logits: dict[str, np.ndarray], name: str, labels: np.ndarray | None, *, told: bool) -> str | None:
    """A scale on which the model does far better than on the named one."""
    predicted = {scale: z.argmax(axis=1) for scale, z in logits.items()}
    if labels is not None:
        accuracy = {scale: (found == labels).mean() for scale, found in predicted.items()}
        best = max(accuracy, key=accuracy.__getitem__)
        if accuracy[best] > accuracy[name] + 0.2:
            return best
    lead = {scale: np.median(np.diff(np.sort(z)[:, -2:])) for scale, z in logits.items()}
    if lead[name] > 200 and lead["0-1"] < 30 and not told:  # No trained model is that sure of a typical input.
        return "0-1"
    commonest = {scale: np.bincount(found).max() / len(found) for scale, found in predicted.items()}
    sees_nothing = name == "0-1" and commonest[name] > 0.95 and commonest["0-255"] < 0.6 and lead["0-255"] < 30
    return "0-255" if sees_nothing and labels is None and not told else None
