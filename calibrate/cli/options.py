"""Arguments that several commands share, and the handling of their output."""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from guard.errors import OptionError

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A .keras or .h5 file.")]
File = Annotated[Path, typer.Argument(metavar="FILE", help="A calibration, made by `guard calibrate`.")]
Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="An .npz (x, y), .npy, CSV, Parquet, or a folder of images.")
]
Pixels = Annotated[str | None, typer.Option(help="The model's scale: 0-1, 0-255, -1-1, imagenet, caffe or none.")]
Label = Annotated[str | None, typer.Option(help="A table's label column, if not label, y, target or class.")]
OutputName = Annotated[str | None, typer.Option(help="The output to guard, where the model has several.")]
Imports = Annotated[
    list[str] | None, typer.Option("--import", help="A module or .py file with custom layers or detectors.")
]
Attacked = Annotated[Path | None, typer.Option(help="Attacked inputs of your own, in any form that DATA takes.")]
Surrogate = Annotated[Path | None, typer.Option(help="A similar model on which to craft attacks, then transfer them.")]
Budget = Annotated[float | None, typer.Option(help="Move the false-alarm budget from the calibration's.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed and data give the same result.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


@contextmanager
def chatter_to_stderr() -> Iterator[None]:
    """Whatever users' modules and libraries print must not mix with a command's result."""
    with redirect_stdout(sys.stderr):
        yield


def require_writable(path: Path, *inputs: Path | None) -> None:
    """Fail before long work, and never overwrite one of the command's own inputs."""
    if any(other and other.resolve() == path.resolve() for other in inputs):
        raise OptionError(f"{path} is one of this command's inputs. Write to another file.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OptionError(f"Cannot write {path}: it must be a file in a folder that exists and is writable.")


def print_json(result: Any) -> None:
    print(json.dumps(_finite(result), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
