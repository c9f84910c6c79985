"""Work out, from the model and the data, what kind of input each of the model's inputs is."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import tree

from calibrate.data.dataset import arrays_of
from calibrate.data.sources import Source
from guard.errors import DataError, ModelError, OptionError
from guard.hooks import walk
from guard.inputs import Field, Inputs

_SAMPLE_VALUES = 2**23
_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 8


class Declared(NamedTuple):
    """What the model itself says of an input. A subclassed model says nothing."""

    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None


def declared_inputs(model: keras.Model, x: Any) -> tuple[list[Declared], list[str] | None, bool]:
    """Each input's declaration, their names, and whether the model takes them as a dict."""
    tensors = getattr(model, "inputs", None)
    if not tensors:
        if isinstance(x, Mapping):
            return [Declared()] * len(x), sorted(x), True
        several = isinstance(x, list | tuple) and 0 < len(x) <= 16 and all(hasattr(part, "shape") for part in x)
        return (
            ([Declared()] * len(x), [str(i) for i in range(len(x))], False) if several else ([Declared()], None, False)
        )
    structure = tensors[0] if isinstance(model, keras.Sequential) and len(tensors) == 1 else model.input
    if any(tensor.dtype == "string" for tensor in tensors):
        raise ModelError("The model takes text. Tokenise outside it, and guard the part that takes token ids.")
    declared = [Declared(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tree.flatten(structure)]
    if isinstance(structure, Mapping):
        if len(structure) != len(declared):
            raise ModelError("The model's inputs are nested. Wrap it in a model that takes a flat dict or list.")
        return [Declared(tuple(t.shape[1:]), t.dtype) for t in structure.values()], list(structure), True
    return declared, [tensor.name for tensor in tensors] if len(tensors) > 1 else None, False


def picture_shape(model: keras.Model) -> tuple[int, ...]:
    """The (height, width, channels) at which to read image files. A size that the model leaves open is 0."""
    shape = declared_inputs(model, None)[0][0].shape
    if shape is None:
        built = (getattr(model, "_build_shapes_dict", None) or {}).values()
        shape = next((tuple(found[1:]) for found in built if isinstance(found, tuple | list)), None)
    if size := getattr(getattr(model, "preprocessor", None), "image_size", None):
        return (*size, 3)
    if shape is None or None in shape:
        return 0, 0, 1 if shape and 1 in (shape[0], shape[-1]) else 3
    layout = _image_layout([int(str(size)) for size in shape])
    if layout is None:
        raise DataError(f"The data holds images, but the model takes inputs of shape {shape}.")
    return tuple(layout[0])


def describe(model: keras.Model, source: Source, pixels: str | None) -> Inputs:
    """Images get a provisional scale, which `scales.settle` then confirms or replaces."""
    declared, keys, as_dict = declared_inputs(model, source.x)
    parts = arrays_of(source, keys, None)
    embeddings = sorted(layer.input_dim for _, layer in walk(model) if isinstance(layer, keras.layers.Embedding))
    is_table = hasattr(source.x, "columns")
    fields = []
    for told, part in zip(declared, parts, strict=True):
        sample = sample_of(part)
        field = _image(told, sample, pixels, bool(source.files)) if pixels != "none" else None
        # An id fits every table that is large enough. Alone, it is meant for the largest.
        fields.append(field or _numbers(told, sample, embeddings if keys else embeddings[-1:]))
    if pixels not in (None, "none") and all(field.kind != "image" for field in fields):
        raise OptionError(f"pixels is for images, but the inputs have the shape {tuple(fields[0].shape)}.")
    rank = {"image": 0, "features": 1, "tokens": 2}
    primary = min(range(len(fields)), key=lambda at: (rank[fields[at].kind], -math.prod(fields[at].shape)))
    named = is_table and keys is None and all(isinstance(name, str) for name in source.x.columns)
    return Inputs(fields, keys, as_dict, primary, list(source.x.columns) if named else None)


def sample_of(part: np.ndarray) -> np.ndarray:
    """Rows from all over the data, which may be sorted."""
    return np.asarray(part[:: max(1, min(part.size // _SAMPLE_VALUES, len(part) // 64))])


def _shape(told: Declared, found: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """The shape to calibrate at, and the axes on which the model takes any size."""
    if told.shape is None:
        return list(found), []
    found = (*found, 1)[: len(told.shape)] if abs(len(found) - len(told.shape)) == 1 else found
    if len(found) != len(told.shape):
        raise DataError(f"The model takes inputs of shape {told.shape}, but the data's have the shape {found}.")
    free = [axis for axis, size in enumerate(told.shape) if size is None]
    return [size or actual for size, actual in zip(told.shape, found, strict=True)], free


def _image_layout(shape: list[int]) -> tuple[list[int], bool] | None:
    """(height, width, channels), and whether the channels come first."""
    layouts = []
    if len(shape) == 3:
        layouts = [(shape, False), ([*shape[1:], shape[0]], True)]
    elif len(shape) == 2:
        layouts = [([*shape, 1], False)]
    elif len(shape) == 1:
        sides = {channels: math.isqrt(shape[0] // channels) for channels in (1, 3)}
        layouts = [([side, side, c], False) for c, side in sides.items() if side * side * c == shape[0]]
    return next((it for it in layouts if it[0][2] in _CHANNELS and min(it[0][:2]) >= _SMALLEST_SIDE), None)


def _image(told: Declared, sample: np.ndarray, pixels: str | None, from_files: bool) -> Field | None:
    found = sample.shape[1:]
    if from_files and told.shape is not None and told.shape[-1] not in _CHANNELS:
        first = len(told.shape) == 3
        found = (found[2], *found[:2]) if first else found[:2] if len(told.shape) == 2 else (math.prod(found),)
    shape, free = _shape(told, found)
    layout = _image_layout(shape)
    if layout is None:
        return None
    # A matrix or a vector is an image only if its values say so: a signal or a table has such shapes too.
    if len(shape) < 3 and not (pixels or from_files or _is_eight_bit(sample)):
        return None
    dtype = told.dtype or "float32"
    provisional = pixels or ("0-1" if dtype.startswith("float") else "0-255")
    return Field("image", shape, dtype, free, provisional, *layout)


def _is_eight_bit(sample: np.ndarray) -> bool:
    levels = sample if sample.dtype == np.uint8 else sample * 255.0
    on_grid = np.abs(levels - np.rint(levels)).max() < 1e-3 and levels.min() >= 0 and 250 < levels.max() < 255.5
    return bool(on_grid) and len(np.unique(np.rint(levels))) > 32


def _numbers(told: Declared, sample: np.ndarray, embeddings: list[int]) -> Field:
    shape, free = _shape(told, sample.shape[1:])
    values = np.nan_to_num(sample.astype(np.float64), nan=0, posinf=0, neginf=0)  # Invalid rows are named later.
    whole = values == np.rint(values)
    vocabulary = next((size for size in embeddings if values.max() < size), None)
    indexes_table = vocabulary is not None and whole.all() and values.min() >= 0
    if indexes_table or not (told.dtype or "float").startswith("float"):
        return Field("tokens", shape, told.dtype or "int32", free, vocabulary=vocabulary if indexes_table else None)
    # A table has a range for each column; a signal has one for each channel.
    axes = tuple(range(max(1, values.ndim - 1))) if not (len(shape) == 1 and free) else None
    if values.shape[1:] != tuple(shape):
        axes = (0,) if len(shape) == 1 and values.size == len(values) * shape[0] else None
    low, high = np.quantile(values, [0.01, 0.99], axis=axes)
    span = np.where(high > low, high - low, np.ptp(values, axis=axes))
    low, span = (np.ravel(part).astype(np.float32) for part in (low, np.where(span > 0, span, 1)))
    return Field("features", shape, told.dtype or "float32", free, low=low, span=span, whole=np.ravel(whole.all(axes)))
