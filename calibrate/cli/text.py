"""Print results for people. Every function takes what `--json` prints."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Summary = dict[str, Any]
_MOST_CLASSES = 12


def _plain(value: Any) -> str:
    """File and class names are users' text: none of it may steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_plain(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=120)).print(table)


def rate(found: Summary) -> str:
    if not found["count"]:
        return "none to judge"
    return f"{found['rate']:.1%} ({found['low']:.1%} to {found['high']:.1%})"


def _detection(rows: list[Summary]) -> None:
    ranked = any("auroc" in row for row in rows)
    _table(
        ["Attack", "Fooled the model", "Rejected (95% interval)", *["AUROC"] * ranked],
        [
            [
                row["name"],
                f"{row['count']} of {row['tried']}",
                rate(row),
                *[f"{row.get('auroc') or 0:.3f}" if row["count"] else ""] * ranked,
            ]
            for row in rows
        ],
    )


def _by_class(rows: list[Summary]) -> None:
    shown = rows if len(rows) <= _MOST_CLASSES else sorted(rows, key=lambda row: -row["rate"] * row["count"])[:5]
    listed = ", ".join(f"{row['name']}: {row['rate']:.1%} of {row['count']}" for row in shown)
    print(_plain(f"By predicted class{'' if shown is rows else ' (the five with most)'}: {listed}."))


def _notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(_plain(f"Note: {note}"))


def calibration(summary: Summary) -> None:
    inputs = ", ".join(
        f"{field['kind']} {tuple(field['shape'])}" + (f" on the {field['pixels']} scale" if field["pixels"] else "")
        for field in summary["inputs"]
    )
    print(f"Model: takes {inputs}; gives {summary['output_kind']} over {summary['classes']} classes.")
    print(_plain(f"Detectors: {', '.join(summary['detectors'])}. Layers: {', '.join(summary['layers']) or 'none'}."))
    alarms = summary["false_alarms"]
    print(
        f"\nFalse alarms: expect {alarms['budget'] * 100:g}% of clean inputs to be rejected (95% interval "
        f"{alarms['low']:.2%} to {alarms['high']:.2%}, from {summary['rows']['threshold']:,} inputs).\n"
        "This holds for traffic like the calibration data, if the model never trained on that data."
    )
    _by_class(summary["by_class"])
    if summary.get("detection"):
        print("\nDetection on held-out inputs, against an attacker who does not have the calibration file:")
        _detection(summary["detection"])
    for cost in summary.get("latency", ()):
        print(
            f"Latency at batch {cost['batch']}: {cost['guarded_ms']:.2f} ms, {cost['ratio']:.2f}x the compiled model "
            f"({cost['guarded_ms'] - cost['bare_ms']:+.2f} ms)."
        )
    stages = sorted(summary["seconds"].items(), key=lambda stage: -stage[1])
    listed = ", ".join(f"{name} {seconds:.1f}" for name, seconds in stages)
    print(f"Calibration took {sum(summary['seconds'].values()):.0f} s: {listed}.")
    _notes(summary["notes"])
    if summary.get("fits_model"):
        print("This calibration fits the model.")
    if summary.get("file"):
        print(
            _plain(f"Saved {summary['file']}; keep it secret. Use it with: model = Guard(model, {summary['file']!r})")
        )


def evaluation(summary: Summary) -> None:
    if summary["left_out"]:
        print(f"Left out {summary['left_out']:,} inputs that calibration saw.")
    alarms = summary["false_alarms"]
    print(f"False alarms on {alarms['count']:,} clean inputs: {rate(alarms)}. The budget is {summary['fpr'] * 100:g}%.")
    _by_class(summary["by_class"])
    if summary["detection"]:
        _detection(summary["detection"])
    if summary["harmless"]:
        rows = [[row["name"], row["count"], rate(row)] for row in summary["harmless"]]
        _table(["Harmless change", "Still right", "Rejected (95% interval)"], rows)


def verdicts(summary: Summary) -> None:
    for row in summary["verdicts"]:
        answer = (
            f"REJECTED\t{row['reason']}" if row["rejected"] else f"accepted\t{_plain(row['class'] or row['label'])}"
        )
        print(f"{_plain(row['input'])}\t{answer}\tp={row['p_value']:.4f}")
    chance = summary["fpr"] * summary["count"]
    print(f"Rejected {summary['rejected']:,} of {summary['count']:,}. Were all clean, about {chance:.1f} would be.")
    _notes(summary["notes"])


def comparison(summary: Summary) -> None:
    if summary["left_out"]:
        print(f"Left out {summary['left_out']:,} inputs that are in the calibration data or the reference.")
    _table(
        ["Compared by", "MMD", "p"], [[t["view"], f"{t['mmd']:.4f}", f"{t['p_value']:.3f}"] for t in summary["tests"]]
    )
    finding = (
        "differ from the calibration data, through drift or attacks. `guard check` shows which look suspicious."
        if summary["differs"]
        else "show no difference from the calibration data. A few attacks among them could still go unnoticed."
    )
    print(f"These {summary['count']:,} inputs (p = {summary['p_value']:.3f}) {finding}")


def attacked(summary: Summary) -> None:
    print(
        f"{summary['successful']:,} of {summary['tried']:,} attacks fooled the model. Their median size is "
        f"{summary['linf']:.4f} in L-infinity and {summary['l2']:.3f} in L2. Saved {_plain(summary['file'])}."
    )


def catalogue(rows: list[Summary]) -> None:
    def cell(value: Any) -> str:
        if not isinstance(value, dict):
            return str(value)
        return " ".join(
            f"{key}={f'{item:.3g}' if isinstance(item, float) else str(item).lower()}" for key, item in value.items()
        )

    _table([heading.capitalize() for heading in rows[0]], [[cell(value) for value in row.values()] for row in rows])
