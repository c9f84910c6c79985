"""What a model takes: structure, shapes and valid values, and the way to and from unit space.

Unit space is where detectors and attacks work, whatever the model's own scale: images are channels-last RGB from
0 to 1, and each feature of a table runs from 0 to 1 over its usual range.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from guard.errors import DataError
from guard.pixels import SCALES, Scale

# Resizing and sharpening overshoot a little; another scale overshoots by far more.
_RANGE_SLACK = 0.25


@dataclass(frozen=True, eq=False)
class Field:
    """One input tensor of a model. Shapes leave out the batch axis."""

    kind: str
    """`image`, `features` or `tokens`."""
    shape: list[int]
    dtype: str
    free_axes: list[int]
    """Axes on which the model takes any size."""
    pixels: str | None = None
    image_shape: list[int] | None = None
    channels_first: bool = False
    low: np.ndarray | None = None
    span: np.ndarray | None = None
    whole: np.ndarray | None = None
    """Which features only ever hold whole numbers."""
    vocabulary: int | None = None

    @property
    def scale(self) -> Scale:
        return SCALES[str(self.pixels)]

    @cached_property
    def valid_range(self) -> tuple[float, float]:
        if self.kind == "image":
            low, high = self.scale.bounds
            return low - _RANGE_SLACK * (high - low), high + _RANGE_SLACK * (high - low)
        if self.vocabulary:
            return 0, self.vocabulary - 1
        limits: Any = np.iinfo(self.dtype) if np.dtype(self.dtype).kind in "iu" else np.finfo(np.float32)
        return float(limits.min), float(limits.max)

    def shaped(self, x: Any) -> np.ndarray:
        """x as a numeric batch of this field's shape. Values are not judged here."""
        array = as_numbers(x)
        if array.shape[1:] == (*self.shape, 1) or (self.shape[-1:] == [1] and array.ndim == len(self.shape)):
            array = array[..., 0] if array.ndim > len(self.shape) else array[..., None]  # As Keras allows.
        if not self.fits(array.shape[1:]):
            expected = ", ".join("any" if axis in self.free_axes else str(n) for axis, n in enumerate(self.shape))
            hint = " For a single input, add the batch axis: x[None]." if self.fits(np.shape(x)) else ""
            raise DataError(f"The model takes batches of shape (n, {expected}). Received: {np.shape(x)}.{hint}")
        return array

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            found == wanted or (axis in self.free_axes and found > 0)
            for axis, (found, wanted) in enumerate(zip(shape, self.shape, strict=True))
        )

    def admit(self, array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The batch in the model's dtype, safe to run, and which of its rows are invalid."""
        low, high = self.valid_range
        takes_floats = self.dtype.startswith("float")
        if takes_floats and array.dtype != self.dtype:
            with np.errstate(over="ignore"):
                array = array.astype(self.dtype)
        axes = tuple(range(1, array.ndim))
        # NaN fails both tests. One over the whole batch is several times quicker than one for each short row.
        if array.size and array.min() >= low and array.max() <= high:
            valid = np.ones(len(array), bool)
        else:
            valid = (array.min(axes) >= low) & (array.max(axes) <= high)
        if not takes_floats and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                cast = array.astype(self.dtype)
            valid &= (cast == array).all(axes)
            array = cast
        if self.kind == "tokens" and not valid.all():  # An id outside the table would fail the whole batch.
            array = np.where(valid.reshape(-1, *[1] * len(axes)), array, np.zeros((), array.dtype))
        return array, ~valid

    def fault(self, row: np.ndarray) -> str:
        """Why `admit` found this row invalid."""
        if not np.isfinite(row).all():
            return "it holds NaN or infinity"
        found = f"its values run from {row.min():g} to {row.max():g}"
        if self.kind == "image":
            return f"{found}, but the calibration is for {self.dtype} pixels on the {self.pixels} scale"
        return f"{found}, but the model takes {self.dtype} from {self.valid_range[0]:g} to {self.valid_range[1]:g}"

    def to_unit(self, x: Any, xp: Any = np) -> Any:
        """Model inputs in unit space. `xp` is NumPy or `keras.ops`."""
        x = np.asarray(x, np.float32) if xp is np else xp.cast(x, "float32")
        if self.kind == "image":
            if len(self.shape) != 3:
                x = xp.reshape(x, (-1, *(self.image_shape or ())))
            x = xp.transpose(x, (0, 2, 3, 1)) if self.channels_first else x
        if self._affine:
            gain, offset = (xp.array(part) for part in self._affine)
            x = (x - offset) / gain
        return xp.flip(x, -1) if self.kind == "image" and self.scale.bgr else x

    def from_unit(self, unit: Any, xp: Any = np) -> Any:
        """The inverse of `to_unit`."""
        x = xp.flip(unit, -1) if self.kind == "image" and self.scale.bgr else unit
        if self._affine:
            gain, offset = (xp.array(part) for part in self._affine)
            x = x * gain + offset
        return self._arranged(x, xp)

    def differentiable(self, unit: Any, xp: Any) -> Any:
        """A tensor in unit space as a model input, still a float where the model takes 8-bit images."""
        x = self.from_unit(unit, xp)
        if self.dtype.startswith("float"):
            return xp.cast(x, self.dtype)
        return x if self.kind == "image" else xp.cast(xp.round(x), self.dtype)

    def from_levels(self, levels: np.ndarray) -> np.ndarray:
        """Model inputs from a batch of 8-bit, channels-last images."""
        return self._arranged(self.scale.from_levels(levels), np).astype(self.dtype)

    def to_levels(self, x: np.ndarray) -> np.ndarray:
        return levels_of(self.to_unit(x))

    def as_delivered(self, unit: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Changed copies of `origin`, as the model inputs that could really arrive: 8-bit, in range, whole."""
        if self.kind == "image":
            return self.from_levels(levels_of(unit))
        if self.kind == "features":
            unit = np.clip(unit, np.minimum(origin, 0), np.maximum(origin, 1))
        x = self.from_unit(unit)
        return np.where(True if self.whole is None else self.whole, np.rint(x), x).astype(self.dtype)

    def _arranged(self, x: Any, xp: Any) -> Any:
        x = xp.transpose(x, (0, 3, 1, 2)) if self.channels_first else x
        return xp.reshape(x, (-1, *self.shape)) if self.kind == "image" and len(self.shape) != 3 else x

    @cached_property
    def _affine(self) -> tuple[np.ndarray, np.ndarray] | None:
        """x = unit * gain + offset, or None where that changes nothing."""
        if self.kind == "image" and self.pixels != "0-1":
            mean, spread = np.array(self.scale.mean, np.float32), np.array(self.scale.spread, np.float32)
            return 255 / spread, -mean / spread
        return None if self.span is None or self.low is None else (self.span, self.low)


@dataclass(frozen=True, eq=False)
class Inputs:
    """All of a model's inputs. Inside the package a batch is a flat list, one array for each field."""

    fields: list[Field]
    keys: list[str] | None
    """The inputs' names, where the model has several or takes a dict."""
    as_dict: bool
    primary: int
    """The field that is attacked and examined: the first image, failing that the first with gradients."""
    columns: list[str] | None = None
    """A table's column names, in the order that the model takes them."""

    @property
    def field(self) -> Field:
        return self.fields[self.primary]

    def flatten(self, x: Any) -> list[np.ndarray]:
        parts = split_inputs(x, self.keys, self.columns)
        arrays = [field.shaped(part) for field, part in zip(self.fields, parts, strict=True)]
        if len({len(array) for array in arrays}) > 1:
            raise DataError(f"The inputs must have equally many rows. Received: {[len(a) for a in arrays]}.")
        return arrays

    def pack(self, flat: list[Any]) -> Any:
        """A flat batch in the structure that the model takes."""
        if self.keys is None:
            return flat[0]
        return dict(zip(self.keys, flat, strict=True)) if self.as_dict else list(flat)

    def with_primary(self, flat: list[Any], primary: Any) -> list[Any]:
        return [primary if index == self.primary else part for index, part in enumerate(flat)]


def split_inputs(x: Any, keys: list[str] | None, columns: list[str] | None = None) -> list[Any]:
    """One entry of x for each input of the model."""
    is_table = hasattr(x, "columns")
    if keys is None:
        if isinstance(x, Mapping) and len(x) == 1:
            return list(x.values())
        return [x[_named(x.columns, columns)] if is_table and columns else x]
    if isinstance(x, Mapping) or is_table:
        return [x[key] for key in _named(x.keys(), keys)]
    if isinstance(x, list | tuple) and len(x) == len(keys):
        return list(x)
    raise DataError(f"The model takes {len(keys)} inputs ({', '.join(keys)}). Pass them as a list or a dict.")


def _named(found: Any, wanted: list[str]) -> list[Any]:
    """The entries of `found` that spell `wanted`, in that order. Letter case counts only where it must."""
    spelled = {str(name).strip().lower(): name for name in found} | {str(name): name for name in found}
    picked = [spelled.get(name, spelled.get(name.strip().lower())) for name in wanted]
    if missing := [name for name, match in zip(wanted, picked, strict=True) if match is None]:
        raise DataError(f"The data lacks {', '.join(missing)}. It has: {', '.join(map(str, found))}.")
    return picked


def as_numbers(x: Any) -> np.ndarray:
    try:
        array = np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)
        if array.dtype.kind not in "fiubUS":
            array = array.astype(np.float32, casting="same_kind" if array.dtype.kind == "c" else "unsafe")
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise DataError(f"Inputs must be a rectangular array of numbers, outside any compiled code: {error}") from error
    if array.dtype.kind in "US" or array.ndim == 0:
        raise DataError(f"Inputs must be a batch of numbers. Received: {array.dtype} of shape {array.shape}.")
    return array


def levels_of(unit: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(unit, 0, 1) * 255).astype(np.uint8)
