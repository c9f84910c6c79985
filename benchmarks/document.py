"""Rewrite the tables and plots of the docs from the result files: python -m benchmarks.document"""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from benchmarks.results import RESULTS, markdown
from benchmarks.review import plots, tables
from benchmarks.victims import EIGHT

DOCS = Path(__file__).parent.parent / "docs"


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"{name}.csv").replace(EIGHT, "eight")


def rates(detectors: str) -> pd.DataFrame:
    found = read("rates").query("detectors == @detectors and seed == 0")
    at_5 = [f"{row.at_5:.1%} ({row.low:.1%}-{row.high:.1%})" for row in found.itertuples()]
    columns = {"rejected at 5%": at_5, "at 1%": found["at_1"].map("{:.1%}".format)}
    return found[["victim", "inputs", "count"]].assign(**columns)


def interfaces() -> pd.DataFrame:
    found = read("interfaces").dropna(subset="batch").query("interface != 'bare script'")
    found["shown"] = [f"{r.ms:,.1f} ms" if r.interface == "bare" else f"{r.ratio:.2f}" for r in found.itertuples()]
    found["column"] = [f"{row.victim}, {row.batch:.0f}" for row in found.itertuples()]
    table = found.pivot(index="interface", columns="column", values="shown")
    return table.loc[found["interface"].unique(), found["column"].unique()].reset_index()


def start_up() -> pd.DataFrame:
    found = read("interfaces").query("batch.isna() or (batch == 1 and peak_mb.notna())")
    return found.assign(seconds=found["ms"] / 1e3)[["victim", "interface", "seconds", "peak_mb"]]


DERIVED: dict[str, Callable[[], pd.DataFrame]] = {
    "fusion": lambda: rates("fusion"),
    "eight": lambda: rates("eight"),
    "calibration": lambda: read("calibration").query("seed == 0").drop(columns="seed"),
    "interfaces": interfaces,
    "start_up": start_up,
    "overload": lambda: read("overload").melt(var_name="measure"),
    "averages": tables.averages,
    "deployed_averages": tables.deployed_averages,
    "default_targets": tables.default_targets,
    "lid_flaw": lambda: tables.flaws("LID"),
    "nic_flaw": lambda: tables.flaws("NIC"),
    "gaps": tables.gaps,
    "peers": tables.peers,
    "leaderboard_cifar10": lambda: tables.leaderboard("cifar10"),
    "leaderboard_mnist": lambda: tables.leaderboard("mnist"),
}


def write_tables(docs: Path) -> None:
    def table(match: re.Match[str]) -> str:
        name = match[1]
        return f"<!-- {name} -->\n{markdown(DERIVED[name]() if name in DERIVED else read(name))}"

    for page in docs.glob("*.md"):
        page.write_text(re.sub(r"<!-- (\w+) -->\n(?:\|.*\n)*", table, page.read_text()))
    (docs / "review-tables.md").write_text(tables.page())


def main() -> None:
    write_tables(DOCS)
    plots.average_detection(DOCS / "figures" / "average-detection.png")
    plots.leaderboard(DOCS / "figures" / "leaderboard.png")


if __name__ == "__main__":
    main()
