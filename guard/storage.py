"""The calibration file's container: plain values in a joblib file, versioned, checksummed and written atomically."""

import hashlib
import io
import math
import os
import pickle
import pickletools
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from guard.errors import CalibrationError
from guard.files import PathLike, replacing

FORMAT = "keras-guard calibration"
VERSION = 1
MOST_BYTES = 2**31
_MOST_VALUES = 1_000_000
_MOST_DEPTH = 24
_BLANK_CHECKSUM = "0" * 64
_DTYPES = ("bool", "uint8", "int32", "int64", "uint64", "float32", "float64")
# Enough to build dicts, lists, numbers, text and bytes. None of these imports or calls anything.
_PLAIN_OPCODES = {
    *("PROTO", "FRAME", "STOP", "MARK", "MEMOIZE", "BINGET", "LONG_BINGET", "NONE", "NEWTRUE", "NEWFALSE"),
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE", "SHORT_BINBYTES"),
    *("BINBYTES", "EMPTY_LIST", "APPEND", "APPENDS", "EMPTY_DICT", "SETITEM", "SETITEMS"),
}
_CODE_OPCODES = {"GLOBAL", "STACK_GLOBAL", "REDUCE", "INST", "OBJ", "NEWOBJ", "NEWOBJ_EX", "BUILD"}


def write(path: PathLike, content: dict[str, Any]) -> None:
    import joblib

    buffer = io.BytesIO()
    envelope = {"format": FORMAT, "version": VERSION, "checksum": _BLANK_CHECKSUM, **_encode(content)}
    joblib.dump(envelope, buffer, protocol=4)
    raw = buffer.getvalue()
    if len(raw) > MOST_BYTES:
        raise CalibrationError(f"The calibration takes {len(raw):,} bytes; the limit is {MOST_BYTES:,}.")
    # The checksum covers every byte of the file, with its own place blanked.
    with replacing(path) as file:
        file.write(raw.replace(_BLANK_CHECKSUM.encode(), hashlib.sha256(raw).hexdigest().encode(), 1))


def read(path: PathLike, fields: list[str]) -> dict[str, Any]:
    """The named fields of a calibration file. Nothing in the file is executed."""

    def fault(cause: str) -> CalibrationError:
        return CalibrationError(f"{path} {cause}. Restore it from a copy, or run `guard calibrate` again.")

    try:
        if (size := os.path.getsize(path)) > MOST_BYTES:
            raise fault(f"has {size:,} bytes, more than the {MOST_BYTES:,} that a calibration may have")
        raw = Path(path).read_bytes()
    except OSError as error:
        raise CalibrationError(f"Cannot read the calibration {path}: {error.strerror}.") from error
    try:
        envelope = _unpickle(raw)
        if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
            raise _Unreadable("is not a keras-guard calibration, or its header is damaged")
        checksum = envelope.get("checksum")
        checksum = checksum if isinstance(checksum, str) and len(checksum) == 64 else _BLANK_CHECKSUM
        blanked = raw.replace(checksum.encode(errors="replace"), _BLANK_CHECKSUM.encode(), 1)
        damage = "" if hashlib.sha256(blanked).hexdigest() == checksum else "is damaged: its checksum does not match"
        version = envelope.get("version")
        if type(version) is int and version != VERSION:
            raise CalibrationError(
                f"{path} has format version {version}, and this release reads version {VERSION}. Upgrade keras-guard, "
                "or calibrate again." + (f" The file also {damage}." if damage else "")
            )
        if missing := [field for field in ("version", *fields) if field not in envelope]:
            raise _Unreadable(f"lacks the field {missing[0]!r}" + (f", and {damage}" if damage else ""))
        if damage:
            raise _Unreadable(damage)
        return _decode({field: envelope[field] for field in fields}, iter(range(_MOST_VALUES)), 0)
    except _Unreadable as error:
        raise fault(str(error)) from None


class _Unreadable(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("a calibration names no class or function")


def _unpickle(raw: bytes) -> Any:
    if not raw:
        raise _Unreadable("is empty")
    stream = io.BytesIO(raw)
    try:
        used = {opcode.name for opcode, _, _ in islice(pickletools.genops(stream), 4 * _MOST_VALUES)}
        if used & _CODE_OPCODES:
            raise _Unreadable("is damaged or holds a pickle that would run code; nothing in it was run")
        if not used <= _PLAIN_OPCODES or "STOP" not in used:
            raise _Unreadable("is damaged, or is not a calibration: it holds more than plain values")
        return _PlainUnpickler(io.BytesIO(raw)).load()
    except _Unreadable:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        ran_out = stream.tell() >= len(raw) and raw.startswith(b"\x80\x04")
        raise _Unreadable("is cut short or damaged" if ran_out else "is damaged, or is not a calibration") from error


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray) and value.dtype.name in _DTYPES:
        little = value.astype(value.dtype.newbyteorder("<"))
        return {"dtype": value.dtype.name, "shape": list(value.shape), "bytes": little.tobytes()}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {str(key): _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise CalibrationError(
        f"A calibration holds only dicts with text keys, lists, numbers, text and arrays of {', '.join(_DTYPES)}. "
        f"Received: {getattr(value, 'dtype', type(value).__name__)}."
    )


def _decode(value: Any, allowance: Iterator[int], depth: int) -> Any:
    # A pickle can refer to one list many times, or to itself.
    if next(allowance, None) is None or depth > _MOST_DEPTH:
        raise _Unreadable("is nested too deeply or holds too many values")
    if isinstance(value, list):
        return [_decode(item, allowance, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"dtype", "shape", "bytes"}:
        return {key: _decode(item, allowance, depth + 1) for key, item in value.items()}
    dtype, shape, data = value["dtype"], value["shape"], value["bytes"]
    try:
        if dtype not in _DTYPES or len(shape) > 8 or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError
        return np.frombuffer(data, np.dtype(dtype).newbyteorder("<"), math.prod(shape)).reshape(shape)
    except (TypeError, ValueError, OverflowError):
        raise _Unreadable("holds a malformed array") from None
