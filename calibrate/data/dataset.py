"""Data fitted to a model: any rows, as model inputs, without holding them all in memory."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from calibrate.data.labels import class_numbers
from calibrate.data.sources import Source
from calibrate.data.tables import table_numbers
from calibrate.progress import Progress
from guard.backend import chunk_rows
from guard.errors import DataError
from guard.inputs import Field, Inputs, as_numbers, split_inputs


@dataclass(frozen=True)
class Dataset:
    inputs: Inputs
    parts: list[np.ndarray]
    """One array or memory map for each field. Images may still be 8-bit."""
    labels: np.ndarray | None = None
    class_names: list[str] | None = None
    names: list[str] = field(default_factory=list)
    """File names, for a folder."""

    @classmethod
    def of(cls, source: Source, inputs: Inputs) -> "Dataset":
        parts = arrays_of(source, inputs.keys, inputs.columns)
        for spec, part in zip(inputs.fields, parts, strict=True):
            if not (_holds_levels(spec, part) and list(part.shape[1:]) == spec.image_shape):
                spec.shaped(part)
        return cls(inputs, parts, names=source.row_names or [str(path) for path in source.files])

    @classmethod
    def read(
        cls, source: Source, inputs: Inputs, progress: Progress, classes: int = 0, class_names: list[str] | None = None
    ) -> "Dataset":
        """Read more data by a recipe that is already settled. With no `classes`, labels are ignored."""
        if source.files and source.x is None:
            if inputs.field.image_shape is None:
                raise DataError(f"The data holds images, but the model takes {inputs.field.kind}.")
            source = source.decoded(tuple(inputs.field.image_shape), progress)
        data = cls.of(source, inputs)
        return data.labelled(replace(source, class_names=class_names or source.class_names), classes)

    def labelled(self, source: Source, classes: int) -> "Dataset":
        if source.y is None or not classes:
            return self
        labels, names = class_numbers(source.y, len(self), classes, source.class_names)
        return replace(self, labels=labels, class_names=names)

    def __len__(self) -> int:
        return len(self.parts[0])

    @property
    def row_size(self) -> int:
        return sum(part[0].size for part in self.parts)

    def take(self, rows: np.ndarray | slice) -> list[np.ndarray]:
        """Those rows as a caller would pass them: on the model's scale, but not yet judged."""
        return [
            _as_input(spec, np.asarray(part[rows])) for spec, part in zip(self.inputs.fields, self.parts, strict=True)
        ]

    def valid(self, rows: np.ndarray, what: str = "Input") -> list[np.ndarray]:
        """Those rows in the model's dtypes. An invalid one is an error."""
        batch = []
        for spec, part in zip(self.inputs.fields, self.take(rows), strict=True):
            admitted, invalid = spec.admit(part)
            if invalid.any():
                at = int(invalid.argmax())
                name = self.names[rows[at]] if self.names else rows[at]
                raise DataError(f"{what} {name} is invalid: {spec.fault(part[at])}. Fix or remove it.")
            batch.append(admitted)
        return batch

    def chunks(self, rows: np.ndarray | None = None, size: int | None = None) -> list[np.ndarray]:
        rows = np.arange(len(self)) if rows is None else rows
        size = size or 2 * chunk_rows(self.parts)
        return [rows[at : at + size] for at in range(0, len(rows), size)]

    def hashes(self) -> np.ndarray:
        """One for each row, the same whether an image came as 8-bit pixels or as floats."""

        def row_hashes(rows: np.ndarray) -> Iterator[bytes]:
            pairs = zip(self.inputs.fields, self.valid(rows), strict=True)
            canonical = [spec.to_levels(part) if spec.kind == "image" else part for spec, part in pairs]
            for row in zip(*canonical, strict=True):
                yield hashlib.sha256(b"".join(part.tobytes() for part in row)).digest()[:8]

        return np.frombuffer(b"".join(digest for rows in self.chunks() for digest in row_hashes(rows)), "<u8")


def arrays_of(source: Source, keys: list[str] | None, columns: list[str] | None) -> list[np.ndarray]:
    if keys is None and isinstance(source.x, dict) and len(source.x) != 1:
        raise DataError(f"Expected an array called x, and optionally y. Found: {', '.join(source.x) or 'nothing'}.")
    found = split_inputs(source.x, keys, columns)
    parts = [table_numbers(part) if hasattr(part, "iloc") else as_numbers(part) for part in found]
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"The inputs must have equally many rows. Received: {[len(part) for part in parts]}.")
    if not parts[0].size:
        raise DataError("The data holds no inputs.")
    return parts


def _holds_levels(spec: Field, part: np.ndarray) -> bool:
    return spec.kind == "image" and part.dtype.kind in "iu"


def _as_input(spec: Field, part: np.ndarray) -> np.ndarray:
    if not _holds_levels(spec, part):
        return spec.shaped(part)
    if list(part.shape[1:]) != spec.image_shape:
        part = spec.shaped(part)
        part = np.moveaxis(part, 1, -1) if spec.channels_first else part
    return spec.from_levels(part if len(spec.shape) == 3 else part.reshape(-1, *(spec.image_shape or ())))
