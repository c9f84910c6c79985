"""The user's own attacked inputs, divided so that none trains a head whose clean original is used elsewhere."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrate.data.dataset import Dataset
from calibrate.data.sources import open_source
from calibrate.progress import Progress
from calibrate.splits import Rows
from guard.errors import DataError
from guard.run import Subject

_SKETCH_WIDTH = 256
_MOST_TRAINING_ROWS = 5000


@dataclass(frozen=True)
class Supplied:
    data: Dataset
    training: np.ndarray
    report: np.ndarray


def divide_supplied(
    attacked: Any, subject: Subject, clean: Dataset, rows: Rows, rng: np.random.Generator, progress: Progress
) -> Supplied:
    data = Dataset.read(
        open_source(attacked), clean.inputs, progress, subject.anatomy.labelled_classes, clean.class_names
    )
    usable = successful_rows(subject, data)
    origins = _originals(data, usable, clean, rng)
    # An attack on an input that calibration never saw may go to either side.
    trains = np.where(origins < 0, rng.random(len(usable)) < 0.8, np.isin(origins, rows.training))
    reports = ~trains & ((origins < 0) | np.isin(origins, np.concatenate([rows.report, rows.threshold])))
    return Supplied(data, rng.permutation(usable[trains])[:_MOST_TRAINING_ROWS], usable[reports])


def successful_rows(subject: Subject, attacked: Dataset) -> np.ndarray:
    """The rows that fool the model. With no labels to tell by, all do."""
    predicted = [subject.logits(attacked.valid(rows, "Attacked input")).argmax(axis=1) for rows in attacked.chunks()]
    if attacked.labels is None:
        return np.arange(len(attacked))
    fooling = np.flatnonzero(np.concatenate(predicted) != attacked.labels)
    if not len(fooling):
        raise DataError("The model gets every attacked input right. Their labels must be the true classes.")
    return fooling


def _originals(attacked: Dataset, usable: np.ndarray, clean: Dataset, rng: np.random.Generator) -> np.ndarray:
    """The clean row that each attack was made from, which is its nearest; or -1 for attacks on other data."""
    from sklearn.neighbors import NearestNeighbors

    field, primary = clean.inputs.field, clean.inputs.primary
    if attacked.take(usable[:1])[primary].shape != clean.take(usable[:1] * 0)[primary].shape:
        return np.full(len(usable), -1)
    size = int(np.prod(field.shape))
    axes = (
        np.eye(size, dtype=np.float32)
        if size <= _SKETCH_WIDTH
        else rng.standard_normal((size, _SKETCH_WIDTH), np.float32)
    )

    def sketch(data: Dataset, rows: np.ndarray | None) -> np.ndarray:
        units = (field.to_unit(data.valid(chunk)[primary]) for chunk in data.chunks(rows))
        return np.concatenate([unit.reshape(len(unit), -1) @ axes for unit in units])

    bank, first_rows = np.unique(sketch(clean, None).round(3), axis=0, return_index=True)
    distances, nearest = NearestNeighbors(n_neighbors=2).fit(bank).kneighbors(sketch(attacked, usable))
    clear = distances[:, 0] < 0.75 * distances[:, 1]
    return np.where(clear | (clear.mean() > 0.2), first_rows[nearest[:, 0]], -1)
