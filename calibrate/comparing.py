"""`compare`: the MMD two-sample test (Gretton et al., 2012), as Grosse et al. (2017) use it on attacks."""

from typing import Any

import keras
import numpy as np

from calibrate.attacks.runner import at_most
from calibrate.data.dataset import Dataset
from calibrate.data.sources import open_source
from calibrate.progress import Progress
from guard.backend import Tensor, concatenate
from guard.calibration import Calibration, as_calibration
from guard.errors import DataError
from guard.files import PathLike
from guard.parts.features import input_rows, layer_rows
from guard.run import Subject

_FEWEST_ROWS, _MOST_ROWS, _WIDEST = 5, 1000, 4096
_SHUFFLES, LEVEL = 999, 0.01


def compare(
    model: keras.Model,
    calibration: Calibration | PathLike,
    x: Any,
    reference: Any = None,
    *,
    seed: int = 0,
    verbose: bool = True,
) -> dict[str, Any]:
    """Whether x, as a whole, differs from the calibration data. It says nothing about any one input.

    The calibration keeps only how suspicious its data looked. Given that data again as `reference`, the test also
    compares the inputs themselves and the model's last layer.
    """
    known, progress, rng = as_calibration(calibration), Progress(verbose), np.random.default_rng(seed)
    scorer, data = known.scorer(model), Dataset.read(open_source(x), known.inputs, progress)
    usual = None if reference is None else Dataset.read(open_source(reference), known.inputs, progress)
    hashes = data.hashes()
    fresh = np.flatnonzero(~np.isin(hashes, known.seen if usual is None else np.union1d(known.seen, usual.hashes())))
    if len(fresh) < _FEWEST_ROWS or (usual is not None and len(usual) < _FEWEST_ROWS):
        raise DataError(
            f"Too little data: each side needs {_FEWEST_ROWS} inputs of its own. Of the {len(data):,} to test, "
            f"{len(data) - len(fresh):,} are in the calibration data or the reference."
        )
    rows = at_most(fresh, _MOST_ROWS, rng)
    labels, scores = concatenate(
        [list(scorer(data.valid(some))[1:]) for some in progress.over(data.chunks(rows), "Scoring")]
    )
    clean = rng.permutation(known.decision.clean)[:_MOST_ROWS]
    # Surprise grows without bound, and one extreme input must not swamp the kernel's scale.
    views = {"suspicion": [np.arcsinh(each)[:, None] for each in (known.decision.suspicion(scores, labels), clean)]}
    if usual is not None:
        read = scorer.subject.compile(lambda weights, flat: _features(scorer.subject, weights, flat))
        sides = [(data, rows), (usual, at_most(np.arange(len(usual)), _MOST_ROWS, rng))]
        found = [concatenate([read(side.valid(some)) for some in side.chunks(picks)]) for side, picks in sides]
        views |= {name: [side[name] for side in found] for name in found[0]}
    tests: list[dict[str, Any]] = [{"view": name, **mmd_test(a, b, rng)} for name, (a, b) in views.items()]
    p_value = min(1.0, len(tests) * min(test["p_value"] for test in tests))
    counts = {"count": len(rows), "left_out": len(data) - len(fresh)}
    return {"differs": p_value <= LEVEL, "p_value": p_value, **counts, "tests": tests}


def mmd_test(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> dict[str, float]:
    """The squared maximum mean discrepancy under three Gaussian kernels, and its rank among shuffled divisions."""
    from sklearn.metrics.pairwise import euclidean_distances

    rows = np.concatenate([first, second], dtype=np.float64)
    squares = euclidean_distances(rows - rows.mean(axis=0), squared=True)
    usual = np.median(squares[squares > 0]) if squares.any() else 1.0
    kernel = sum(np.exp(-squares / (width * usual)) for width in (0.25, 1, 4)) / 3
    sides = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    divisions = np.vstack([sides, rng.permuted(np.tile(sides, (_SHUFFLES, 1)), axis=1)])
    discrepancies = ((divisions @ kernel) * divisions).sum(axis=1)
    return {"mmd": float(discrepancies[0]), "p_value": float((discrepancies >= discrepancies[0] - 1e-12).mean())}


def _features(subject: Subject, weights: list[Tensor], flat: list[Tensor]) -> dict[str, Tensor]:
    last = subject.anatomy.chosen[-1:]
    run = subject.run(weights, flat, last)
    views = {"last layer": layer_rows(run, last[0], _WIDEST) if last else run.logits}
    return views if subject.inputs.field.kind == "tokens" else {"inputs": input_rows(run, _WIDEST), **views}
