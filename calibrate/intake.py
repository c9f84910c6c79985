"""Bring a model and its data together, refusing early whatever would go wrong later."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from calibrate.data.dataset import Dataset
from calibrate.data.describe import describe, picture_shape
from calibrate.data.scales import settle
from calibrate.data.sources import open_source
from calibrate.progress import Progress
from calibrate.survey import probe_rows, survey
from guard.calibration import require_model
from guard.errors import DataError
from guard.inputs import Inputs
from guard.pixels import scale_named
from guard.run import Subject

_SAMPLE_ROWS = 128
_READINGS = {
    "one_logit": "The one linear output is read as a logit, and an attack as a change of its sign. If this is a "
    "regression model, the guard does not protect it.",
    "multi_label": "The outputs are read as independent labels. The figures are for attacks that change the top one.",
}


def take_in(
    model: keras.Model,
    x: Any,
    y: Any,
    progress: Progress,
    *,
    pixels: str | None = None,
    layers: Sequence[str] | None = None,
    output: str | None = None,
) -> tuple[Subject, Dataset, list[str]]:
    """The model as detectors see it, the data as the model takes it, and notes for the user."""
    require_model(model)
    pixels = pixels and str(pixels).lower()
    if pixels not in (None, "none"):
        scale_named(str(pixels))
    source = open_source(x, y)
    if source.files and source.x is None:
        source = source.decoded(picture_shape(model), progress)
    inputs = describe(model, source, pixels)
    data = Dataset.of(source, inputs)
    rows = np.unique(np.linspace(0, len(data) - 1, _SAMPLE_ROWS).astype(int))
    probe = _runnable(data, np.resize(rows, probe_rows(data.row_size)))
    subject = Subject(model, inputs, survey(model, inputs, probe, layers, output))
    data = data.labelled(source, subject.anatomy.labelled_classes)
    inputs = _with_scales(subject, data, rows, pixels)
    subject, data = subject.with_inputs(inputs), replace(data, inputs=inputs)
    if data.labels is not None:
        _require_agreement(subject.logits(data.valid(rows)).argmax(axis=1), data.labels[rows], subject.anatomy.classes)
    return subject, data, [*source.notes, *filter(None, [_READINGS.get(subject.anatomy.output_kind)])]


def _runnable(data: Dataset, rows: np.ndarray) -> list[np.ndarray]:
    """Inputs to look inside the model with, before their validity can be judged."""
    pairs = zip(data.inputs.fields, data.take(rows), strict=True)
    return [field.admit(np.nan_to_num(part, posinf=0, neginf=0))[0] for field, part in pairs]


def _with_scales(subject: Subject, data: Dataset, rows: np.ndarray, pixels: str | None) -> Inputs:
    fields, batch = list(data.inputs.fields), _runnable(data, rows)
    labels = None if data.labels is None else data.labels[rows]
    for at, field in enumerate(fields):
        if field.kind != "image":
            continue

        def answers(images: np.ndarray, at: int = at) -> np.ndarray:
            return subject.logits([*batch[:at], images, *batch[at + 1 :]])

        stored = np.asarray(data.parts[at][rows])
        if stored.dtype.kind in "iu" and 0 <= stored.min() <= stored.max() <= 255:
            stored = field.to_levels(batch[at])
        elif stored.dtype.kind not in "iu":
            stored = batch[at]
        fields[at] = replace(field, pixels=settle(subject.model, field, stored, pixels, answers, labels))
    return replace(data.inputs, fields=fields)


def _require_agreement(predicted: np.ndarray, labels: np.ndarray, classes: int) -> None:
    agreement = (predicted == labels).mean()
    if agreement >= (0.5 if classes <= 20 else 0.25):
        return
    # What the agreement would be if each label stood for the class that the model usually gives it.
    usual = sum(np.bincount(predicted[labels == label]).max() for label in np.unique(labels)) / len(labels)
    renumbered = usual > 0.7 and len(np.unique(predicted)) > 1 and len(np.unique(labels)) < len(labels) / 3
    cause = (
        "The classes seem to be numbered differently: folders and text labels count in alphanumeric order, from 0."
        if renumbered
        else "The likely cause is another pixel scale, channel order or column order, or the wrong model."
    )
    raise DataError(
        f"The model agrees with only {agreement:.0%} of {len(labels)} sampled labels. {cause} If the model really is "
        "that weak, leave the labels out."
    )
