"""Rewrite the tables and plots of the docs from the result files: python -m benchmarks.document"""

import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from benchmarks.results import RESULTS, markdown
from benchmarks.review import plots, tables
from benchmarks.review.rows import DATASETS
from benchmarks.victims import EIGHT
from guard.detectors.registry import BUILT_IN, DEFAULT

DOCS = Path(__file__).parent.parent / "docs"
_TIMED = ("table", "cifar10", "resnet50")


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"{name}.csv").replace(EIGHT, "eight")


def _percent(share: float) -> str:
    return "n/a" if pd.isna(share) else f"{100 * share:.1f}"


def _by_victim(found: pd.DataFrame) -> pd.DataFrame:
    """Each cell is the rate at 5%, then at 1%, and the count."""
    cells = [f"{_percent(row.at_5)} / {_percent(row.at_1)} ({row.count})" for row in found.itertuples()]
    found = found.assign(cell=cells, inputs=found["inputs"].str.replace(":eps=0.25", ""))
    table = found.pivot(index="inputs", columns="victim", values="cell")
    return table.loc[found["inputs"].unique(), found["victim"].unique()].reset_index()


def beyond() -> pd.DataFrame:
    found = read("rates").query("seed == 0 and victim in @DATASETS")
    found = found.sort_values("victim", key=lambda names: names.map(DATASETS.index), kind="stable")
    attacks = found[~found["inputs"].str.contains("clean|harmless")]
    means = attacks.groupby("victim")["at_5"].mean().map(_percent).to_dict()
    mean = pd.DataFrame([{"inputs": "mean of the attacks", **means}])
    return pd.concat([_by_victim(attacks), mean, _by_victim(found.drop(attacks.index))])


def other_models() -> pd.DataFrame:
    return _by_victim(read("rates").query("seed == 0 and victim not in @DATASETS"))


def seeds() -> pd.DataFrame:
    found = read("rates").query("victim in ('table', 'tumours')")
    return (
        (100 * found.pivot(index=["victim", "inputs"], columns="seed", values="at_5"))
        .rename(columns="seed {}".format)
        .reset_index()
    )


def unseen() -> pd.DataFrame:
    found = read("unseen")
    rates = {"when trained on": "seen", "when left out": "at_5", "false alarms": "false_alarms"}
    table = pd.DataFrame({"family": found["left_out"], "attacks": found["count"].astype(str)})
    table = table.assign(**{title: 100 * found[column] for title, column in rates.items()})
    return pd.concat([table, pd.DataFrame([{"family": "mean", **table[list(rates)].mean()}])])


def _timings() -> pd.DataFrame:
    found = read("interfaces").sort_values("batch")
    return found.assign(column=[f"{row.victim}, {row.batch}" for row in found.itertuples()])


def _ratios(names: list[str]) -> pd.DataFrame:
    found = _timings()
    columns = [f"{victim}, {batch}" for victim in _TIMED for batch in sorted(found["batch"].unique())]
    ratios = found["ratio"].map(lambda ratio: f"{ratio:.{1 if ratio >= 10 else 2}f}")
    table = found.assign(ratio=ratios).pivot(index="interface", columns="column", values="ratio")
    return table.reindex(index=names, columns=columns).rename_axis("").reset_index()


def interfaces() -> pd.DataFrame:
    bare = _timings().query("interface == 'check'").set_index("column")["bare_ms"].map("{:,.1f} ms".format)
    table = _ratios(["predict", "check", "export", "HTTP", "guard check"])
    return pd.concat([pd.DataFrame([{"": "bare", **bare}]), table])[table.columns]


def start_up() -> pd.DataFrame:
    commands = _timings().query("interface == 'guard check' and batch != 64")
    commands = commands.assign(
        what="guard check, " + commands["batch"].astype(str),
        seconds=commands["ms"] / 1e3,
        bare=commands["bare_ms"] / 1e3,
    )
    columns = ["victim", "what", "seconds", "bare", "peak_mb", "bare_mb"]
    found = pd.concat([read("start_up"), commands])[columns].rename(columns={"bare": "bare_seconds"})
    return found.sort_values("victim", key=lambda names: names.map(_TIMED.index), kind="stable")


DERIVED: dict[str, Callable[[], pd.DataFrame]] = {
    "beyond": beyond,
    "other_models": other_models,
    "seeds": seeds,
    "unseen": unseen,
    "ablation": lambda: read("ablation").drop(columns="victim"),
    "calibration": lambda: read("calibration").query("seed == 0").drop(columns="seed"),
    "scale": lambda: read("scale").assign(ms=lambda found: found["ms"] / 1e3).rename(columns={"ms": "seconds"}),
    "interfaces": interfaces,
    "each_detector": lambda: _ratios([name for name in BUILT_IN if name != DEFAULT]),
    "start_up": start_up,
    "overload": lambda: read("overload").melt(var_name="measure"),
    "averages": tables.averages,
    "deployed_averages": tables.deployed_averages,
    "default_targets": tables.default_targets,
    "lid_flaw": lambda: tables.flaws("LID"),
    "nic_flaw": lambda: tables.flaws("NIC"),
    "gaps": tables.gaps,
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
