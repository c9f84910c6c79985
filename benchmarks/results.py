"""The result files: one CSV for each benchmark, in which a new run replaces its own earlier rows."""

import fcntl
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

RESULTS = Path(__file__).parent / "results"


def record(name: str, key: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    new = pd.DataFrame([{**key, **row} for row in rows])
    print(new.to_string(index=False, float_format="{:.3f}".format), flush=True)
    merge(RESULTS / f"{name}.csv", new, list(key))


def merge(
    path: Path, new: pd.DataFrame, key: Sequence[str], finish: Callable[[pd.DataFrame], pd.DataFrame] | None = None
) -> None:
    """Add rows, in place of those that agree with one of them in the key columns."""
    with _locked(path):
        if path.stat().st_size:
            old = pd.read_csv(path)
            replaced = pd.MultiIndex.from_frame(old[key]).isin(pd.MultiIndex.from_frame(new[key]))
            new = pd.concat([old[~replaced], new], ignore_index=True)
        (finish(new) if finish else new).round(4).to_csv(path, index=False)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Runs on different data sets may share the machine."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def auroc(clean: np.ndarray, attacked: np.ndarray) -> float:
    """From scores, higher being more suspicious."""
    return roc_auc_score([0] * len(clean) + [1] * len(attacked), [*clean, *attacked])


def markdown(frame: pd.DataFrame) -> str:
    def cell(value: Any) -> str:
        if pd.isna(value) or not isinstance(value, float):
            return "" if pd.isna(value) else str(value)
        return f"{value:,.0f}" if value >= 100 or value.is_integer() else f"{value:.{1 if value >= 10 else 2}f}"

    rows = [list(frame.columns), ["---"] * frame.shape[1], *frame.itertuples(index=False)]
    return "".join(f"| {' | '.join(map(cell, row))} |\n" for row in rows)


def peak_megabytes() -> float:
    """Of this process so far, on Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
