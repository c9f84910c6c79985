"""Request and reply bodies: TensorFlow Serving's predict protocol, images and .npy tensors."""

import base64
import io
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson
from pydantic_core import from_json, to_json

from guard.errors import DataError
from guard.pixels import pixel_count
from guard.run import named_outputs
from guard.serving.limits import Limits, Refusal
from guard.verdict import INVALID, Verdict
from guard.wrapper import Guard

_NPY_PREFIX, _MOST_NPY_HEADER = 12, 10_000  # The header follows its length, and ends in a newline.


class Query(NamedTuple):
    batch: list[np.ndarray]
    by_column: bool = False


def from_json_body(body: bytes, guard: Guard, limits: Limits) -> Query:
    try:
        request = from_json(body, allow_inf_nan=True)
    except ValueError as error:
        raise DataError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise DataError("The body must be a JSON object with either 'instances' or 'inputs'.")
    if request.get("signature_name") not in (None, "", "serving_default"):
        raise DataError("The only signature is 'serving_default'.")
    by_column = "inputs" in request
    x = request["inputs" if by_column else "instances"]
    if not by_column and isinstance(x, list) and x and isinstance(x[0], dict) and not _is_binary(x[0]):
        if not all(isinstance(row, dict) and row.keys() == x[0].keys() for row in x):
            raise DataError("Every instance must name the same inputs.")
        x = {key: [row[key] for row in x] for key in x[0]}

    def column(rows: Any) -> Any:
        if not isinstance(rows, list):
            raise DataError("Inputs must be a list, with one entry for each instance.")
        _require_batch(len(rows), limits)
        if not all(map(_is_binary, rows)):
            return _numbers(rows)
        try:
            return _images([base64.b64decode(row["b64"]) for row in rows], guard, limits)
        except (ValueError, TypeError):
            raise DataError("A 'b64' value is not valid Base64.") from None

    x = {key: column(rows) for key, rows in x.items()} if isinstance(x, dict) else column(x)
    return Query(_batch(x, guard), by_column)


def from_images(files: list[bytes], guard: Guard, limits: Limits) -> Query:
    _require_batch(len(files), limits)
    return Query(_batch(_images(files, guard, limits), guard))


def from_npy(body: bytes, guard: Guard, limits: Limits) -> Query:
    try:  # np.load would allocate whatever the header claims.
        shape, fortran, dtype, start = _npy_header(body[: body.index(b"\n", _NPY_PREFIX, _MOST_NPY_HEADER) + 1])
        x = np.frombuffer(body, dtype, math.prod(shape), start).reshape(shape, order="F" if fortran else "C")
    except Exception:  # The header is a Python literal, whose parser fails in many ways.
        raise DataError("The body is not a whole .npy array of numbers.") from None
    batch = _batch(x, guard)
    _require_batch(len(x), limits)
    return Query(batch)


@lru_cache(256)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """Remembered, because a client sends the same one each time, and parsing it takes as long as a small model."""
    stream, npy = io.BytesIO(header), np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return *read(stream), stream.tell()


def _batch(x: Any, guard: Guard) -> list[np.ndarray]:
    """Only at the calibrated size: the budget holds there, and every other size would cost a compilation."""
    inputs = guard.calibration.inputs
    batch = inputs.flatten(x)
    for field, part in zip(inputs.fields, batch, strict=True):
        if list(part.shape[1:]) != field.shape:
            raise DataError(f"Resize or pad each input to the shape {tuple(field.shape)}. Received: {part.shape[1:]}.")
    return batch


def _is_binary(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def _numbers(rows: list[Any]) -> np.ndarray:
    try:  # With a stated dtype, one long string cannot make every element as wide as itself.
        return np.array(rows, np.float64)
    except (ValueError, TypeError, OverflowError):
        raise DataError("Inputs must be rectangular lists of numbers.") from None


def _require_batch(count: int, limits: Limits) -> None:
    if count == 0:
        raise DataError("The request holds no inputs.")
    if count > limits.batch:
        raise Refusal(413, f"The request holds {count} inputs; the limit is {limits.batch}.")


def _images(files: list[bytes], guard: Guard, limits: Limits) -> np.ndarray:
    if (pixels := sum(map(pixel_count, files))) > limits.image_pixels:
        raise Refusal(413, f"The images hold {pixels:,} pixels; the limit is {limits.image_pixels:,}.")
    return np.concatenate([guard.read_image(file) for file in files])


def reply(verdict: Verdict, guard: Guard, *, by_column: bool) -> tuple[int, dict[str, Any]]:
    """A rejection is an error with no 'predictions' key, so that no old client can take it for an answer."""
    shown = verdict.accepted | (guard.mode == "monitor")
    columns = {name: _for_json(output[shown]) for name, output in named_outputs(guard.model, verdict.outputs).items()}
    if len(columns) == 1:
        whole = rows = next(iter(columns.values()))
    else:
        whole, rows = columns, [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if shown.all():
        return 200, {"outputs": whole} if by_column else {"predictions": rows}
    return 422, {
        "error": f"{verdict.rejected.sum()} of {len(verdict)} inputs were rejected.",
        "rejected": np.flatnonzero(verdict.rejected).tolist(),
        "invalid": np.flatnonzero(verdict.reasons == INVALID).tolist(),
        "accepted": [
            {"index": at, "prediction": row} for at, row in zip(np.flatnonzero(shown).tolist(), rows, strict=True)
        ],
    }


def _for_json(output: np.ndarray) -> Any:
    """Rows that `encoded` writes without making a Python number of each value."""
    values = np.ascontiguousarray(output, None if output.dtype.kind in "iub" else np.float64)
    if np.isfinite(values).all():
        return values
    # orjson would write null, where TensorFlow Serving writes NaN and Infinity.
    return [orjson.Fragment(to_json(row, inf_nan_mode="constants")) for row in values.tolist()]


def encoded(content: dict[str, Any]) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def status() -> dict[str, Any]:
    return {
        "model_version_status": [
            {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
        ]
    }


def metadata(guard: Guard) -> dict[str, Any]:
    def described(name: str, dtype: str, shape: list[int]) -> dict[str, Any]:
        kind = {"float16": "half", "float32": "float", "float64": "double"}.get(dtype, dtype)
        dims = [{"size": str(size), "name": ""} for size in (-1, *shape)]
        return {"dtype": f"DT_{kind.upper()}", "tensor_shape": {"dim": dims, "unknown_rank": False}, "name": name}

    inputs, empty = guard.calibration.inputs, guard.check(iter(()))
    signature = {
        "inputs": {
            name: described(name, field.dtype, field.shape)
            for name, field in zip(inputs.keys or ["inputs"], inputs.fields, strict=True)
        },
        "outputs": {
            name: described(name, output.dtype.name, output.shape[1:])
            for name, output in named_outputs(guard.model, empty.outputs).items()
        },
        "method_name": "tensorflow/serving/predict",
    }
    return {
        "model_spec": {"name": guard.name, "signature_name": "", "version": "1"},
        "metadata": {"signature_def": {"signature_def": {"serving_default": signature}}},
    }
