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
        columns = (chunk, verdict.rejected, verdict.labels, verdict.p_value, verdict.reasons, *verdict.scores.values())
        rows += [
            {
                "input": data.names[row] if data.names else row,
                "rejected": rejected,
                "label": label,
                "class": known.class_names[label] if known.class_names and label >= 0 else None,
                "p_value": p_value,
                "reason": reason,
                "scores": dict(zip(verdict.scores, scores, strict=True)),
            }
            for row, rejected, label, p_value, reason, *scores in zip(*(it.tolist() for it in columns), strict=True)
        ]
    rejected = sum(1 for row in rows if row["rejected"])
    return {"fpr": guard.fpr, "count": len(rows), "rejected": rejected, "notes": source.notes, "verdicts": rows}
