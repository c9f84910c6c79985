"""Open data as users have it: arrays, streams, .npz and .npy files, tables and image folders."""

import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from keras import tree

from calibrate.data.tables import read_table, without_labels
from calibrate.progress import Progress
from guard.errors import DataError
from guard.inputs import as_numbers
from guard.pixels import decode_image
from guard.streams import is_stream, labelled_batches

MOST_STREAMED_ROWS = 2_000_000
MOST_STREAMED_BYTES = 2**35
_IMAGE_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_UNREADABLE_IMAGE_SUFFIXES = {".avif", ".heic", ".heif"}


@dataclass(frozen=True, eq=False)
class Labelled:
    """Inputs that carry their own labels, as the result of `calibrate.attack` does."""

    x: Any
    """As the model takes them."""
    y: np.ndarray
    """Their right classes."""


@dataclass(frozen=True)
class Source:
    """Data as it was found, before it is fitted to a model."""

    x: Any
    y: Any = None
    files: list[Path] = field(default_factory=list)
    """For a folder. `decoded` turns them into `x`."""
    notes: list[str] = field(default_factory=list)
    class_names: list[str] | None = None
    row_names: list[str] = field(default_factory=list)

    def decoded(self, shape: tuple[int, ...], progress: Progress) -> "Source":
        """With the files read at (height, width, channels). No height stands for the first file's size."""
        if not shape[0]:
            shape = (*decode_image(self.files[0], None).shape[:2], shape[2])
        images = (decode_image(path, shape)[None] for path in progress.over(self.files, "Reading images"))
        return replace(self, x=_spool([image] for image in images)[0])


def open_source(x: Any, y: Any = None, label_column: str | None = None) -> Source:
    if isinstance(x, Source):
        source = x
    elif isinstance(x, str | os.PathLike):
        source = _open_path(Path(x), label_column)
    elif isinstance(x, Labelled):
        source = Source(x.x, x.y)
    elif hasattr(x, "columns"):
        source = Source(*without_labels(x, label_column))
    else:
        source = _drain(x) if is_stream(x) else Source(x)
    return source if y is None else replace(source, y=y, class_names=None)


def _open_path(path: Path, label_column: str | None) -> Source:
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if path.is_dir():
        return _open_folder(path)
    suffix = path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES:
        return Source(None, files=[path])
    if suffix in (".csv", ".tsv", ".txt", ".parquet"):
        return Source(*without_labels(read_table(path), label_column))
    if suffix not in (".npy", ".npz"):
        raise DataError(f"Cannot read {path}. Data is an .npz, .npy, .csv or .parquet file, or a folder of images.")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return Source(loaded)
        with loaded:
            arrays = {name.lower() if name in ("X", "Y") else name: loaded[name] for name in loaded.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"Cannot read {path} as NumPy arrays of numbers: {error}") from error
    y = arrays.pop("y", None)
    return Source(arrays.get("x", arrays), y)  # Without an x, the arrays are named after the model's inputs.


def _open_folder(root: Path) -> Source:
    """Sub-folders are classes, in the alphanumeric order in which Keras numbers them."""

    def visible(names: list[str]) -> list[str]:
        return sorted(name for name in names if not name.startswith(".") and name != "__MACOSX")

    found = []
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = visible(folders)
        found += [Path(folder, name) for name in visible(names)]
    if unreadable := [path for path in found if path.suffix.lower() in _UNREADABLE_IMAGE_SUFFIXES]:
        raise DataError(f"Cannot read {unreadable[0]}: convert {unreadable[0].suffix} images to PNG or JPEG.")
    files = [path for path in found if path.suffix.lower() in _IMAGE_SUFFIXES]
    if not files and (archives := [path for path in found if path.suffix.lower() == ".npz"]):
        return _open_archives(archives)
    if not files:
        raise DataError(f"{root} holds no images ({', '.join(sorted(_IMAGE_SUFFIXES))}).")
    strays = sorted(set(found) - set(files))
    notes = [f"Left out {len(strays)} files that are not images, such as {strays[0]}."] if strays else []
    classes = visible([entry.name for entry in root.iterdir() if entry.is_dir()])
    loose = [path for path in files if path.parent == root]
    if len(classes) < 2 or loose:
        if len(classes) > 1 and len(loose) < len(files):
            notes.append(f"Sub-folders were not taken as classes, because {loose[0]} lies outside them.")
        return Source(None, None, files, notes)
    return Source(None, np.array([path.relative_to(root).parts[0] for path in files]), files, notes, classes)


def _open_archives(paths: list[Path]) -> Source:
    """A folder of .npz files, such as a review folder, as one set."""
    names: list[str] = []

    def batches() -> Iterator[tuple[Any, Any]]:
        for path in paths:
            source = _open_path(path, None)
            names.extend(f"{path}[{row}]" for row in range(len(tree.flatten(source.x)[0])))
            yield source.x, source.y

    return replace(_drain(batches()), row_names=names)


def _drain(stream: Any) -> Source:
    if hasattr(stream, "cardinality") and int(stream.cardinality()) == -1:
        raise DataError("This tf.data set repeats for ever. Remove .repeat(), or bound it with .take(n).")
    labels: list[Any] = []
    structure: list[Any] = []

    def flat_batches() -> Iterable[list[np.ndarray]]:
        rows = size = 0
        for x, y in labelled_batches(stream):
            structure[:] = [x]
            labels.append(y)
            parts = [as_numbers(part) for part in tree.flatten(x)]
            rows, size = rows + len(parts[0]), size + sum(part.nbytes for part in parts)
            if rows > MOST_STREAMED_ROWS or size > MOST_STREAMED_BYTES:
                raise DataError(f"The stream exceeds {MOST_STREAMED_ROWS:,} rows or 32 GB. Pass a part of it.")
            yield parts

    arrays = _spool(flat_batches())
    if not arrays:
        raise DataError("The data holds no inputs.")
    single_target = not any(y is None or isinstance(y, dict | tuple) for y in labels)
    y = np.concatenate([np.atleast_1d(batch) for batch in labels]) if single_target else None
    return Source(tree.pack_sequence_as(structure[0], arrays), y)


def _spool(batches: Iterable[list[np.ndarray]]) -> list[np.ndarray]:
    """Join batches in temporary files, so that the data need not fit in memory."""
    files: list[Any] = []
    first: list[np.ndarray] = []
    for parts in batches:
        if not files:
            files, first = [tempfile.TemporaryFile() for _ in parts], parts  # noqa: SIM115
        for file, part, like in zip(files, parts, first, strict=True):
            if part.shape[1:] != like.shape[1:]:
                raise DataError(
                    f"Batches must agree in shape: found {like.shape} and {part.shape}. Batch the data, and resize or "
                    "pad it to one size."
                )
            if not np.can_cast(part.dtype, like.dtype, "same_kind"):
                raise DataError(f"Batches must agree in type: found {like.dtype} and {part.dtype}.")
            file.write(part.astype(like.dtype).tobytes())
    joined = []
    for file, like in zip(files, first, strict=True):
        with file:
            file.flush()
            joined.append(np.memmap(file, like.dtype, "r").reshape(-1, *like.shape[1:]))
    return list(joined)
