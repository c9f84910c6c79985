"""The review's Figure 4, and the leaderboard's plot."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from matplotlib.transforms import Bbox

from benchmarks.review import tables

_THREATS = {"white": ("o", "#0072b2"), "black": ("s", "#222222"), "gray": ("^", "#e69f00")}
_KINDS = {
    "the default": "#d55e00",
    "the review's eight": "#0072b2",
    "other built-in": "#999999",
    "other libraries": "#009e73",
}


def average_detection(path: Path) -> None:
    paper = tables.beside_published().query("attack == 'average'")
    panels = {
        "Published": paper.assign(dr=paper["dr_published"]),
        "Ours, the review's protocol": paper,
        "Ours, deployed at 5% false alarms": tables.deployed().query("attack == 'average'"),
    }
    figure = Figure(figsize=(13, 3.8), layout="constrained")
    for axes, (title, cells) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        means = cells.pivot_table(index="detector", columns="threat", values="dr")
        means = means.loc[[name for name in (*tables.EIGHT, "fusion") if name in means.index]]
        for threat, (marker, colour) in _THREATS.items():
            axes.plot(means.index, means[threat], marker, color=colour, label=f"{threat} box")
        axes.plot(means.index, means.mean(axis=1), "_", color="#009e73", markersize=24, markeredgewidth=3, label="all")
        axes.set(title=title, ylim=(0, 103), xmargin=0.07)
        axes.grid(axis="y", alpha=0.3)
        axes.tick_params(axis="x", labelsize=8)
    figure.axes[0].set_ylabel("Detection, %, mean of the data sets")
    figure.axes[0].legend(loc="lower right", ncols=2)
    figure.savefig(path, dpi=100)


def leaderboard(path: Path) -> None:
    figure = Figure(figsize=(13, 6), layout="constrained")
    datasets = ("cifar10", "mnist")
    for axes, dataset in zip(figure.subplots(1, 2), datasets, strict=True):
        found = tables.standings(dataset)
        for kind, colour in _KINDS.items():
            some = found[found["detector"].map(_kind) == kind]
            axes.scatter(some["ratio_64"], some["at 5%"], 130 if kind == "the default" else 35, colour, label=kind)
        axes.set(title=tables.TITLES[dataset], xscale="log", ylim=(0, 104), xlim=(0.6, 1.9 * found["ratio_64"].max()))
        ticks = [tick for tick in (1, 1.5, 2, 3, 5, 10, 20, 50) if tick < axes.get_xlim()[1]]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel="Time at batch 64, against the bare model", ylabel="Attacks rejected at 5% false alarms, %")
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.draw_without_rendering()
    for axes, dataset in zip(figure.axes, datasets, strict=True):
        _label(axes, tables.standings(dataset))
    figure.savefig(path, dpi=100)


def _kind(detector: str) -> str:
    at = 0 if detector == "fusion" else 1 if detector in tables.EIGHT else 3 if " " in detector else 2
    return list(_KINDS)[at]


def _label(axes: Axes, found: pd.DataFrame) -> None:
    """Each name goes where it covers nothing, or is left out. Gray points choose last."""
    points = axes.transData.transform(found[["ratio_64", "at 5%"]])
    taken: list[Bbox] = []
    for at in np.argsort(found["detector"].map(_kind) == "other built-in", kind="stable"):
        name, x, y = found[["detector", "ratio_64", "at 5%"]].iloc[at]
        for dx, dy in ((7, -3), (-7, -3), (4, 5), (4, -11), (-4, 5), (-4, -11)):
            side = "left" if dx > 0 else "right"
            text = axes.annotate(name, (x, y), (dx, dy), textcoords="offset points", ha=side, fontsize=8)
            box = text.get_window_extent()
            if (
                not box.count_overlaps(taken)
                and not box.padded(2).count_contains(np.delete(points, at, axis=0))
                and box.x0 > axes.bbox.x0
            ):
                taken.append(box)
                break
            text.remove()
