"""The cells of detection.csv. Rates and budgets are in percent."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from benchmarks.results import auroc, merge
from benchmarks.review.rows import DATASETS, THREATS, Row, rows_of, table_number
from benchmarks.review.study import PUBLISHED, Study

AVERAGE = "average"
_COLUMN = ["protocol", "table", "threat", "dataset", "detector", "budget"]
_ORDER = "table threat dataset attack detector dr fpr protocol budget auroc n dr_low dr_high n_clean".split()  # noqa: SIM905


@dataclass(frozen=True)
class Judged:
    """A detector's view of some images."""

    scores: np.ndarray
    flagged: np.ndarray


def rates(clean: Judged, attacked: Judged) -> dict[str, Any]:
    count, hits = len(attacked.flagged), int(attacked.flagged.sum())
    found = {"fpr": round(100 * clean.flagged.mean(), 2), "n": count, "n_clean": len(clean.flagged)}
    if not count:
        return found
    low, high = binomtest(hits, count).proportion_ci()
    percents = {
        name: round(100 * share, 2) for name, share in {"dr": hits / count, "dr_low": low, "dr_high": high}.items()
    }
    return {**found, **percents, "auroc": round(auroc(clean.scores, attacked.scores), 3)}


def cell(row: Row, detector: str, clean: Judged, attacked: Judged, budget: float = np.nan) -> dict[str, Any]:
    names = {"threat": row.threat, "attack": row.name, "detector": PUBLISHED.get(detector, detector)}
    return {**names, "budget": budget, **rates(clean, attacked)}


def record_cells(study: Study, protocol: str, cells: list[dict[str, Any]], file: str = "detection") -> None:
    found = pd.DataFrame(cells).assign(protocol=protocol, dataset=study.name)
    found["table"] = [table_number(study.name, threat) for threat in found["threat"]]
    key = ["protocol", "table", "attack", "detector"]
    merge(study.results / f"{file}.csv", found.reindex(columns=_ORDER), key, _with_averages)


def _with_averages(cells: pd.DataFrame) -> pd.DataFrame:
    """Each complete column gets the plain mean of its rows. The interval takes them to be independent."""
    cells = cells[cells["attack"] != AVERAGE]
    names = {
        (name, threat): [r.name for r in rows_of(name) if r.threat == threat] for name in DATASETS for threat in THREATS
    }
    averages = []
    for key, rows in cells.groupby(_COLUMN, dropna=False, sort=False):
        column = dict(zip(_COLUMN, key, strict=True))
        if len(rows) < len(names[column["dataset"], column["threat"]]):
            continue
        means, known = rows[["dr", "fpr", "auroc", "n_clean"]].mean(), rows[rows["n"] > 0]
        smoothed = (known["dr"] / 100 * known["n"] + 1) / (known["n"] + 2)
        reach = 196 * np.sqrt((smoothed * (1 - smoothed) / (known["n"] + 2)).sum()) / len(known)
        bounds = {"dr_low": max(0, means["dr"] - reach), "dr_high": min(100, means["dr"] + reach)}
        averages.append({**column, "attack": AVERAGE, **means, **bounds, "n": rows["n"].sum()})
    cells = pd.concat([cells, pd.DataFrame(averages)]).astype({"n": int, "n_clean": int, "budget": "Int64"})
    places = [[*names[row.dataset, row.threat], AVERAGE].index(row.attack) for row in cells.itertuples()]
    cells = cells.assign(place=places).sort_values(["protocol", "table", "budget", "place"], kind="stable")
    return cells[_ORDER].round({"dr": 2, "fpr": 2, "auroc": 3, "dr_low": 2, "dr_high": 2})
