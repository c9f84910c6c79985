"""Write files and folders whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from guard.errors import GuardError, OptionError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file, readable by its owner alone, that takes the place of `path` only once it is whole."""
    target = Path(path).resolve()
    try:
        with tempfile.NamedTemporaryFile(dir=target.parent, prefix=f".{target.name}.", delete=False) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                file.close()
                if target.exists():
                    os.chmod(file.name, target.stat().st_mode & 0o777)
                os.replace(file.name, target)
            finally:
                Path(file.name).unlink(missing_ok=True)
    except OSError as error:
        raise GuardError(f"Cannot write {path}: {error.strerror or error}.") from error


def require_new_folder(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise OptionError(f"{path} already exists. Name a new or empty folder.")


@contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """A private scratch folder that becomes `path` once it is whole. Nothing of the user's is overwritten."""
    target = Path(path).resolve()
    require_new_folder(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=target.parent, prefix=f".{target.name}."))
        try:
            yield scratch
            scratch.replace(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise GuardError(f"Cannot write {path}: {error.strerror or error}.") from error
