"""Verdicts for a file or folder, as plain rows."""

from typing import Any

from calibrate.data.dataset import Dataset
from calibrate.data.sources import Source
from calibrate.progress import Progress
from guard.wrapper import Guard


def check_source(guard: Guard, source: Source) -> dict[str, Any]:
    known, progress = guard.calibration, Progress()
    data = Dataset.read(source, known.inputs, progress)
    rows = []
    for chunk in progress.over(data.chunks(), "Checking"):
        verdict = guard.check(known.inputs.pack(data.take(chunk)))
        for at, row in enumerate(chunk.tolist()):
            label = int(verdict.labels[at])
            rows.append(
                {
                    "input": data.names[row] if data.names else row,
                    "rejected": bool(verdict.rejected[at]),
                    "label": label,
                    "class": known.class_names[label] if known.class_names and label >= 0 else None,
                    "p_value": float(verdict.p_value[at]),
                    "reason": str(verdict.reasons[at]),
                    "scores": {name: float(scores[at]) for name, scores in verdict.scores.items()},
                }
            )
    rejected = sum(1 for row in rows if row["rejected"])
    return {"fpr": guard.fpr, "count": len(rows), "rejected": rejected, "notes": source.notes, "verdicts": rows}
