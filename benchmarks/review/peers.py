"""Other libraries' detectors under the `deployed` protocol: the same images, split and threshold rule."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.review.cells import record_cells
from benchmarks.review.deployed import cells_of, images_of
from benchmarks.review.study import Study
from calibrate import attack

_THRESHOLD_SHARE, _ATTACKED_EACH = 0.38, 200
_EPOCHS = {"mnist": 5, "svhn": 5, "cifar10": 3, "tiny-imagenet": 1}  # Those that run through the victim.


def run(study: Study, alibi_python: Path | None) -> None:
    x, y = study.victim.clean
    cut = round(len(x) * _THRESHOLD_SHARE)
    sets = [x[:cut], *images_of(study)]
    for library, python in {"art": sys.executable, "alibi": alibi_python}.items():
        if python is None:
            print("Leaving out alibi-detect: name its environment's python with --alibi-python.")
            continue
        found = _scores(study, library, Path(python), (x[cut:], y[cut:]), np.concatenate(sets))
        cells, costs = [], []
        for name in {key.partition("/")[0]: None for key in found}:
            threshold, *others = np.split(found[f"{name}/scores"], np.cumsum([len(each) for each in sets[:-1]]))
            p_values = [(1 + cut - np.searchsorted(np.sort(threshold), each)) / (1 + cut) for each in others]
            cells += cells_of(study, name, [np.column_stack(pair) for pair in zip(others, p_values, strict=True)])
            columns = ("fit_seconds", "bare_ms_1", "ratio_1", "bare_ms_64", "ratio_64")
            costs.append({"detector": name, **dict(zip(columns, found[f"{name}/costs"], strict=True))})
        record_cells(study, "deployed", cells)
        study.record("costs", costs, "detector")


def _scores(
    study: Study, library: str, python: Path, fit: tuple[np.ndarray, np.ndarray], scored: np.ndarray
) -> dict[str, np.ndarray]:
    path = study.victim.cached(library, hashlib.sha256(scored.tobytes()).hexdigest()[:8], suffix=".npz")
    if not path.exists():
        hostile = study.victim.remembered("peer lessons", make=lambda: _lessons(study, *fit))
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            source, result = Path(folder, "input.npz"), Path(folder, "output.npz")
            np.savez(source, fit=fit[0], hostile=hostile, scored=scored, epochs=_EPOCHS[study.name])
            script = Path(__file__).with_name("peer_process.py")
            command = [python, "-P", script, library, study.victim.model_path, source, result]
            subprocess.run(list(map(str, command)), check=True, env=os.environ | {"KERAS_BACKEND": "tensorflow"})
            result.replace(path)
    return dict(np.load(path))


def _lessons(study: Study, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Attacks of several kinds and strengths for the supervised peers, each on images of its own."""
    eps, length = (0.25, 2.0) if study.name == "mnist" else (8 / 255, 0.5)
    specs = [f"{name}eps={scale * eps:g}" for name in ("fgsm:", "pgd:steps=6:") for scale in (0.5, 1, 2)]
    specs += [f"bim:norm=2:steps=6:eps={length}", "cw_linf:confidence=1:steps=20"]
    parts = np.array_split(np.arange(min(len(x), _ATTACKED_EACH * len(specs))), len(specs))
    found = [attack(study.victim.model, x[rows], y[rows], spec) for spec, rows in zip(specs, parts, strict=True)]
    return np.concatenate([each.x for each in found])
