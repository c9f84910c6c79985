"""An evaluation as one self-contained HTML page, with no scripts and no outside resources."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np
from PIL import Image

from calibrate.cli.text import rate
from calibrate.evaluation import Evaluation, Outcome

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#8c6d31")
_CLEAN_COLOUR = "#555"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { margin-top: 2.2rem } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #ddd; overflow-wrap: anywhere }
.bar { width: 10rem; height: .7rem; background: #eee } .bar div { height: 100%; background: #0072b2 }
.plots { display: flex; flex-wrap: wrap; gap: 1rem } svg { flex: 1 1 24rem; font-size: 12px }
.key span { margin-right: 1rem; white-space: nowrap }
img { width: 44px; height: 44px; margin: 1px; image-rendering: pixelated; object-fit: contain }
"""


class _Markup(str):
    """Text that is already HTML. Every other cell is escaped."""


def render_page(evaluation: Evaluation, model_name: str) -> str:
    summary, title = evaluation.summary(), escape(f"keras-guard evaluation of {model_name}")
    alarms = summary["false_alarms"]
    detection = [
        [
            row["name"],
            f"{row['count']} of {row['tried']}",
            rate(row),
            _bar(row["rate"]),
            f"{row['auroc']:.3f}" if row["count"] else "",
        ]
        for row in summary["detection"]
    ]
    sections = {
        "Detection": _table(["Attack", "Fooled the model", "Rejected (95% interval)", "", "AUROC"], detection)
        + "<p>Only attacks that turned a right answer into a wrong one count. An attacker who has the calibration file "
        "does far better than one who does not; rows named <i>adaptive</i> measure that.</p>",
        "Curves": _plots(evaluation),
        "False alarms by harmless change": _table(
            ["Change, at full strength", "Still classified rightly", "Rejected (95% interval)"],
            [[row["name"], row["count"], rate(row)] for row in summary["harmless"]],
        ),
        "False alarms by predicted class": _table(
            ["Class", "Inputs", "Rejected", ""],
            [[row["name"], row["count"], f"{row['rate']:.1%}", _bar(row["rate"])] for row in summary["by_class"]],
        ),
        "Latency, measured at calibration": _table(
            ["Batch", "Compiled model", "Guarded", "Ratio"],
            [
                [it["batch"], f"{it['bare_ms']:.2f} ms", f"{it['guarded_ms']:.2f} ms", f"{it['ratio']:.2f}x"]
                for it in evaluation.latency
            ],
        ),
        "Examples": _examples(evaluation),
    }
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"
        f"<p>At a false-alarm budget of {evaluation.fpr * 100:g}%, the guard rejected <b>{rate(alarms)}</b> of "
        f"{alarms['count']:,} clean inputs that calibration never saw.</p>"
        + "".join(f"<h2>{heading}</h2>{body}" for heading, body in sections.items() if body)
    )


def _table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    def line(cells: Iterable[Any], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{c if isinstance(c, _Markup) else escape(str(c))}</{tag}>" for c in cells)

    return f"<table>{line(headings, 'th')}{''.join(line(row, 'td') for row in rows)}</table>" if rows else ""


def _bar(share: float | None) -> _Markup:
    return _Markup(f'<div class="bar"><div style="width:{share or 0:.1%}"></div></div>')


def _plots(evaluation: Evaluation) -> str:
    sets = [(evaluation.clean, _CLEAN_COLOUR)]
    sets += [(it, _COLOURS[at % len(_COLOURS)]) for at, it in enumerate(evaluation.attacks) if len(it.p_values)]
    grid, edges = np.geomspace(1e-3, 1, 120), np.geomspace(1e-3, 1, 13)

    def caught(outcome: Outcome) -> np.ndarray:
        return (outcome.p_values[:, None] <= grid).mean(axis=0)

    def histogram(outcome: Outcome) -> np.ndarray:
        return np.histogram(np.clip(outcome.p_values, 1e-3, 1), edges)[0].repeat(2) / len(outcome.p_values)

    roc = [(caught(evaluation.clean), caught(outcome), colour) for outcome, colour in sets]
    spread = [(edges.repeat(2)[1:-1], histogram(outcome), colour) for outcome, colour in sets]
    key = "".join(f'<span style="color:{colour}">&#9632; {escape(outcome.name)}</span> ' for outcome, colour in sets)
    charts = _chart(roc, "False alarms", "Detection", evaluation.fpr) + _chart(
        spread, "P-value", "Share of inputs", evaluation.fpr
    )
    return f'<div class="plots">{charts}</div><p class="key">{key}</p><p>The dashed line is the budget.</p>'


def _chart(lines: Sequence[tuple[np.ndarray, np.ndarray, str]], across: str, up: str, budget: float) -> str:
    """A logarithmic axis from 0.1% to 100% across, and a linear one up."""

    def x(share: float) -> float:
        return round(440 + 130 * float(np.log10(max(share, 1e-3))), 1)

    def y(share: float) -> float:
        return round(250 - 240 * float(share), 1)

    parts = [f'<text x="245" y="286" text-anchor="middle">{across}</text>']
    parts.append(f'<text transform="translate(11 130) rotate(-90)" text-anchor="middle">{up}</text>')
    for share in (0.001, 0.01, 0.1, 1):
        parts.append(f'<path d="M{x(share)} 10V250" stroke="#ddd"/>')
        parts.append(f'<text x="{x(share)}" y="267" text-anchor="middle">{share * 100:g}%</text>')
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path d="M50 {y(share)}H440" stroke="#ddd"/>')
        parts.append(f'<text x="46" y="{y(share) + 4}" text-anchor="end">{share:.0%}</text>')
    parts.append(f'<path d="M{x(budget)} 10V250" stroke="#222" stroke-dasharray="4"/>')
    for xs, ys, colour in lines:
        points = " ".join(f"{x(a)},{y(b)}" for a, b in zip(xs, ys, strict=True))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
    return f'<svg viewBox="0 0 465 292" role="img" aria-label="{up} by {across}">{"".join(parts)}</svg>'


def _examples(evaluation: Evaluation) -> str:
    def pictures(images: list[np.ndarray]) -> _Markup:
        tags = []
        for levels in images:
            buffer, picture = io.BytesIO(), Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
            picture.thumbnail((128, 128))
            picture.save(buffer, "PNG")
            tags.append(f'<img alt="" src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">')
        return _Markup("".join(tags) or "none")

    if not any(evaluation.clean.pictures.values()):
        return ""
    rows = [[it.name, pictures(it.pictures[True]), pictures(it.pictures[False])] for it in evaluation.attacks]
    wrongly = f"<p>Clean, but rejected:<br>{pictures(evaluation.clean.pictures[True])}</p>"
    return _table(["Attack", "Caught", "Missed"], rows) + wrongly
