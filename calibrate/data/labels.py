"""Turn integer, one-hot and text labels into class numbers."""

from typing import Any

import numpy as np

from guard.errors import DataError


def class_numbers(y: Any, rows: int, classes: int, names: list[str] | None) -> tuple[np.ndarray, list[str] | None]:
    """Text labels are numbered by their place in `names`, or else in sorted order, as Keras and scikit-learn do."""
    labels = np.asarray(y)
    if labels.ndim == 0 or len(labels) != rows:
        raise DataError(f"There are {rows:,} inputs but {len(np.atleast_1d(labels)):,} labels.")
    if labels.ndim == 2 and labels.shape[1] > 1:
        if labels.shape[1] != classes:
            raise DataError(f"The one-hot labels have {labels.shape[1]} columns, but the model has {classes} classes.")
        return labels.argmax(axis=1), None
    if labels.size != rows:
        raise DataError(f"Labels must be class numbers, names or one-hot rows. Received shape {labels.shape}.")
    labels = labels.reshape(rows)
    if labels.dtype.kind in "OSU":
        text = np.array([(v.decode(errors="replace") if isinstance(v, bytes) else str(v)).strip() for v in labels])
        if (blank := np.isin(text, ["", "nan", "None", "<NA>"])).any():
            raise DataError(f"Input {blank.argmax()} has no label. Label every input, or none.")
        numeric = all(value.replace(",", ".").replace(".", "", 1).isdecimal() for value in set(text))
        if not numeric or (names and len(names) == classes):
            return _numbered(text, classes, names)
        labels = np.char.replace(text, ",", ".").astype(float)
    if not (labels == np.rint(labels)).all():
        raise DataError("Labels must be classes, but these hold fractions or NaN. keras-guard guards classifiers.")
    if labels.min() < 0 or labels.max() >= classes:
        raise DataError(
            f"Labels run from {int(labels.min())} to {int(labels.max())}, but the model's classes run from 0 to "
            f"{classes - 1}."
        )
    return labels.astype(np.int64), None


def _numbered(text: np.ndarray, classes: int, names: list[str] | None) -> tuple[np.ndarray, list[str]]:
    names = names or sorted(set(text.tolist()))
    if len(names) != classes:
        raise DataError(
            f"The data names {len(names)} classes ({', '.join(names[:12])}), but the model has {classes}, so they "
            "cannot be matched in order. Add an empty folder for each absent class, or use class numbers."
        )
    number = {name: index for index, name in enumerate(names)}
    if strangers := sorted(set(text.tolist()) - set(names)):
        raise DataError(f"The label {strangers[0]!r} is none of the calibration's classes: {', '.join(names[:12])}.")
    return np.array([number[name] for name in text.tolist()]), names
