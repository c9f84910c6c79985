"""`refresh`: move the threshold to recent trusted traffic, without refitting any detector."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np
from scipy.stats import binom

from calibrate.data.dataset import Dataset
from calibrate.data.sources import open_source
from calibrate.evaluation import false_alarm_report
from calibrate.progress import Progress
from guard.backend import concatenate
from guard.calibration import Calibration, as_calibration
from guard.decision import rows_needed
from guard.errors import DataError
from guard.files import PathLike

_FEWEST_ROWS = 200
_LARGEST_DRIFT = np.log(3)  # In surprise: three times the false alarms.


def refresh(
    model: keras.Model, calibration: Calibration | PathLike, x: Any, *, fpr: float | None = None, verbose: bool = True
) -> Calibration:
    """A calibration whose budget holds on traffic like x. Data that looks attacked is refused."""
    old, progress = as_calibration(calibration), Progress(verbose)
    fpr, scorer = old.fpr if fpr is None else fpr, old.scorer(model)
    data = Dataset.read(open_source(x), old.inputs, progress)
    hashes, rows = np.unique(data.hashes(), return_index=True)
    rows = np.sort(rows[~np.isin(hashes, old.seen)])
    if len(rows) < (needed := max(_FEWEST_ROWS, rows_needed(fpr))):
        raise DataError(
            f"Too little data: this needs {needed:,} inputs that the calibration has not seen, not {len(rows):,}."
        )
    with progress.stage("threshold"):
        labels, scores = concatenate(
            [list(scorer(data.valid(chunk))[1:]) for chunk in progress.over(data.chunks(rows), "Scoring")]
        )
    decision = old.decision.with_threshold(scores, labels)
    _require_benign(old.decision.clean, decision.clean)
    report = {
        **false_alarm_report(decision, fpr, scores, labels, old.class_names),
        "rows": {**old.report["rows"], "threshold": len(rows)},
        "notes": ["The threshold was refreshed. Run `guard evaluate` for detection at the new one."],
        "seconds": dict(progress.seconds),
    }
    return replace(old, fpr=float(fpr), decision=decision, seen=np.union1d(old.seen, hashes), report=report)


def _require_benign(before: np.ndarray, now: np.ndarray) -> None:
    """Drift moves the bulk of the suspicions a little. Attacks move some of them very far."""
    drift = float(np.median(now) - np.median(before))
    if not drift <= _LARGEST_DRIFT or not np.isfinite(now).all():
        raise DataError(
            "This data looks attacked, or is far from the calibration data: even its typical input is suspicious. "
            "If you trust it, run `guard calibrate` on it."
        )
    extreme = max(2, len(before) // 200)
    far = int((now - max(drift, 0) > before[-extreme]).sum())
    # Twice the expected share, since the old quantile is itself an estimate.
    if binom.sf(far - 1, len(now), 2 * extreme / len(before)) < 0.001:
        raise DataError(
            f"This data looks attacked: {far:,} of {len(now):,} inputs are extremely suspicious, where drift explains "
            f"about {len(now) * extreme / len(before):.0f}. Find them with `guard check`, or use other data."
        )
