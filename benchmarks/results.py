"""The result files: one CSV for each benchmark, in which a new run replaces its own earlier rows."""

import resource
from pathlib import Path
from typing import Any

import pandas as pd

RESULTS = Path(__file__).parent / "results"


def record(name: str, key: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    path, new = RESULTS / f"{name}.csv", pd.DataFrame([{**key, **row} for row in rows])
    print(new.to_string(index=False, float_format="{:.3f}".format), flush=True)
    if path.exists():
        old = pd.read_csv(path)
        new = pd.concat([old[~(old[list(key)] == list(key.values())).all(axis=1)], new])
    RESULTS.mkdir(exist_ok=True)
    new.round(4).to_csv(path, index=False)


def peak_megabytes() -> float:
    """Of this process so far, on Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
