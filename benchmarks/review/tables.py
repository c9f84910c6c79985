"""The review's tables, with ours beside the published, and the leaderboard. All come from the result files."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import pandas as pd

from benchmarks.results import RESULTS, markdown
from benchmarks.review.rows import DATASETS, THREATS, table_number
from benchmarks.review.study import PUBLISHED

TITLES = {"mnist": "MNIST", "cifar10": "CIFAR-10", "svhn": "SVHN", "tiny-imagenet": "Tiny-ImageNet"}
EIGHT = list(PUBLISHED.values())
LARGEST_GAP = 10


@cache
def ours(name: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"{name}.csv")


def published(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(__file__).with_name("published") / f"{name}.csv")


def deployed(budget: int = 5) -> pd.DataFrame:
    return ours("detection").query("protocol == 'deployed' and budget == @budget")


def beside_published(file: str = "detection") -> pd.DataFrame:
    """The `paper` cells that the review has too. Its figures end in `_published`."""
    found = ours(file).query("protocol == 'paper'")
    found = found.assign(variant=found["detector"], detector=found["detector"].str.extract(r"^([\w+]+)")[0])
    key = ["table", "threat", "dataset", "attack", "detector"]
    return found.merge(published("tables"), on=key, suffixes=("", "_published"))


def _grid(
    cells: pd.DataFrame, text: Callable[[pd.Series], str], rows: list[str], column: str = "detector"
) -> pd.DataFrame:
    """In order of first appearance."""
    shown = cells.assign(text=cells.apply(text, axis=1)).pivot(index=rows, columns=column, values="text")
    return cells[rows].drop_duplicates().merge(shown[cells[column].unique()].reset_index(), on=rows)


def _pair(found: float, other: float, digits: int = 0) -> str:
    first = "none" if pd.isna(found) else f"{found:.{digits}f}"
    return first if pd.isna(other) else f"{first} ({other:.{digits}f})"


def _in_order(cells: pd.DataFrame, detectors: list[str]) -> pd.DataFrame:
    chosen = cells[cells["detector"].isin(detectors)]
    return chosen.sort_values("detector", key=lambda names: names.map(detectors.index), kind="stable")


def accuracy(dataset: str) -> pd.DataFrame:
    found = (
        ours("accuracy")
        .query("dataset == @dataset")
        .merge(published("accuracy"), how="left", on=["dataset", "attack"], suffixes=("", "_published"))
    )
    direct, gray = found.query("threat != 'gray'"), found.query("threat == 'gray'")
    table = direct.query("inputs == 'exact' or threat == 'none'")
    columns = {"accuracy (published)": [_pair(row.accuracy, row.accuracy_published, 1) for row in table.itertuples()]}
    for title, some in {"direct": direct, "transferred": gray}.items():
        exact, rounded = (some.query("inputs == @inputs").set_index("attack") for inputs in ("exact", "8-bit"))
        counts = {
            name: f"{row.successful:.0f}, {rounded['successful'][name]:.0f} of {row.tried:.0f}"
            for name, row in exact.iterrows()
        }
        columns[title] = list(table["attack"].map(counts))
    sizes = {"L2": table["l2"], "Linf x 255": 255 * table["linf"]}
    return table[["attack"]].assign(**columns, **sizes)


def detection(number: int) -> pd.DataFrame:
    cells = _in_order(beside_published().query("table == @number"), EIGHT)
    false_alarms = _grid(cells.query("attack == 'average'"), lambda c: _pair(c.fpr, c.fpr_published, 1), ["attack"])
    rates = _grid(cells, lambda c: _pair(c.dr, c.dr_published), ["attack", "n"])
    return pd.concat([rates, false_alarms.assign(attack="false alarms")])


def deployed_detection(number: int) -> pd.DataFrame:
    cells = _in_order(deployed().query("table == @number"), ["fusion", *EIGHT])
    false_alarms = _grid(cells.query("attack == 'average'"), lambda c: f"{c.fpr:.1f}", ["attack"])
    rates = _grid(cells, lambda c: "none" if pd.isna(c.dr) else f"{c.dr:.0f} / {c.auroc:.2f}", ["attack", "n"])
    return pd.concat([rates, false_alarms.assign(attack="false alarms")])


def costs() -> pd.DataFrame:
    found = _in_order(ours("costs").merge(published("stars"), how="left"), ["fusion", *EIGHT])
    found = found.sort_values("dataset", key=lambda names: names.map(DATASETS.index), kind="stable")

    def with_stars(column: str, stars: str, digits: int) -> list[str]:
        pairs = zip(found[column], found[stars].fillna(0), strict=True)
        return [f"{value:.{digits}f} {'★' * int(count)}".strip() for value, count in pairs]

    columns = {
        "overhead, MB": with_stars("megabytes", "overhead", 2),
        "complexity, s": with_stars("fit_seconds", "complexity", 1),
        "latency, batch 1": with_stars("ratio_1", "latency", 2),
        "batch 64": found["ratio_64"],
    }
    return found[["dataset", "detector"]].assign(**columns)


def averages() -> pd.DataFrame:
    def text(cell: pd.Series) -> str:
        pair = _pair(cell.dr, cell.dr_published)
        return f"**{pair}**" if cell.dr < cell.dr_published - LARGEST_GAP else pair

    cells = _in_order(beside_published().query("attack == 'average'"), EIGHT)
    return _grid(cells, text, ["table", "dataset", "threat"])


def deployed_averages() -> pd.DataFrame:
    cells = _in_order(deployed().query("attack == 'average'"), ["fusion", *EIGHT, "softmax"])
    return _grid(cells, lambda cell: f"{cell.dr:.0f}", ["threat", "dataset", "n"])


def flaws(detector: str) -> pd.DataFrame:
    cells = beside_published("flaws").query("attack == 'average' and detector == @detector")
    table = _grid(cells, lambda c: f"{c.dr:.0f} at {c.fpr:.0f}", ["table", "dataset", "threat", "n"], "variant")
    printed = cells.drop_duplicates("table")
    fpr = printed["fpr_published"].map(" at {:.0f}".format).where(printed["fpr_published"].notna(), "")
    table.insert(4, "printed", list(printed["dr_published"].map("{:.0f}".format) + fpr))
    return table


def gaps() -> pd.DataFrame:
    """Each average that falls short of the published one, with the experiments on that detector."""
    short = beside_published().query("attack == 'average' and dr < dr_published - @LARGEST_GAP")
    trials = pd.concat(map(beside_published, ("flaws", "causes"))).query("attack == 'average'")
    rows = []
    for cell in _in_order(short, EIGHT).itertuples():
        own = trials[(trials["table"] == cell.table) & (trials["detector"] == cell.detector)]
        found = "; ".join(
            f"{it.variant[len(it.detector) :].strip(', ')} {it.dr:.0f} at {it.fpr:.0f}" for it in own.itertuples()
        )
        names = {"detector": cell.detector, "table": f"{cell.table}, {cell.dataset}, {cell.threat}"}
        rows.append(
            {
                **names,
                "published": f"{cell.dr_published:.0f}",
                "ours": f"{cell.dr:.0f} at {cell.fpr:.0f}",
                "experiments": found,
            }
        )
    return pd.DataFrame(rows)


def default_targets() -> pd.DataFrame:
    cells = ours("detection").query(
        "protocol == 'deployed' and detector == 'fusion' and attack == 'average' and budget < 10"
    )
    table = _grid(
        cells, lambda c: f"{c.dr:.1f} ({c.dr_low:.0f}-{c.dr_high:.0f}), {c.n}", ["dataset", "budget"], "threat"
    )
    alarms = cells.drop_duplicates(["dataset", "budget"])
    return table.assign(**{"false alarms": [f"{row.fpr:.1f} of {row.n_clean}" for row in alarms.itertuples()]})


def standings(dataset: str) -> pd.DataFrame:
    """By detector: mean detection over all of the data set's rows, and costs."""
    cells = ours("detection").query("protocol == 'deployed' and dataset == @dataset and attack != 'average'")
    overall = cells.pivot_table(index="detector", columns="budget", values="dr").rename(columns="at {:.0f}%".format)
    at_5 = cells.query("budget == 5")
    by_threat = at_5.pivot_table(index="detector", columns="threat", values="dr")[list(THREATS)]
    rest = at_5.groupby("detector")[["auroc", "fpr"]].mean()
    spent = ours("costs").query("dataset == @dataset").set_index("detector")[["ratio_1", "ratio_64", "fit_seconds"]]
    return overall.join([by_threat, rest]).join(spent).sort_values("at 5%", ascending=False).reset_index()


def leaderboard(dataset: str) -> pd.DataFrame:
    names = {
        "auroc": "AUROC",
        "fpr": "false alarms",
        "ratio_1": "cost, 1",
        "ratio_64": "cost, 64",
        "fit_seconds": "fit, s",
    }
    return standings(dataset).rename(columns=names)


def page() -> str:
    return "\n".join(_sections())


def _sections() -> Iterator[str]:
    yield (
        "# The review's tables\n\nGenerated by `python -m benchmarks.document`. [The method](review-method.md) and "
        "[what they show](review.md) have their own pages.\nRates are in percent. Figures in brackets, and stars, are "
        "from Aldahdooh et al. (2022). `n` counts successful attacks; intervals are in\n"
        "[`detection.csv`](../benchmarks/results/detection.csv).\n"
    )
    yield (
        "## Table 7: accuracy under attack\n\nAccuracy is the clean accuracy times the share of attacks that fail. "
        "`direct` and `transferred` give the successes\nunrounded, the successes at 8 bits, and the images tried. "
        "Sizes are medians over the direct successes.\n"
    )
    for dataset, title in TITLES.items():
        yield f"### {title}\n\n{markdown(accuracy(dataset))}"
    for threat in THREATS:
        for dataset, title in TITLES.items():
            number = table_number(dataset, threat)
            yield f"## Table {number}: {title}, {threat} box\n\n`paper`: detection.\n\n{markdown(detection(number))}"
            yield f"`deployed`: detection at a 5% budget / AUROC.\n\n{markdown(deployed_detection(number))}"
    yield (
        "## Table 20: overhead, complexity and latency\n\nWhat a detector stores, the time of its own fit, and "
        "`Guard.check` as a multiple of the compiled bare model. More stars\nmean more cost in the review's "
        "estimate.\n\n" + markdown(costs())
    )
    yield "## Figure 4\n\n![Average detection by threat](figures/average-detection.png)\n"
    yield (
        "## Figures 5 to 8\n\nWhat the last convolution responds to, on clean and attacked images from MNIST (LeCun, "
        "Cortes and Burges) and CIFAR-10\n(Krizhevsky, Nair and Hinton).\n"
    )
    for dataset in ("mnist", "cifar10"):
        yield f"![Grad-CAM on {TITLES[dataset]}](figures/grad-cam-{dataset}.png)\n"
