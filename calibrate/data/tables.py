"""Read CSV and Parquet tables, as programs and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from guard.errors import DataError, unknown

LABEL_COLUMNS = ("label", "labels", "y", "target", "class")


def read_table(path: Path) -> Any:
    """A data frame. For a CSV, its cells are still text and its index holds the line numbers."""
    import pandas as pd

    try:
        if path.suffix.lower() == ".parquet":
            return pd.read_parquet(path)
        return _parse(path.read_text(encoding="utf-8-sig"), path)
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise DataError(f"Cannot read {path}: {error}") from error


def _parse(text: str, path: Path) -> Any:
    import pandas as pd

    def rows(source: str, separator: str) -> dict[int, list[str]]:
        reader = csv.reader(io.StringIO(source), delimiter=separator, skipinitialspace=True)
        numbered = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        return {line: row for line, row in numbered if any(row) and not row[0].startswith("# ")}

    def usual_width(found: dict[int, list[str]]) -> int:
        return Counter(sum(map(bool, row)) for row in found.values()).most_common(1)[0][0] if found else 0

    # The comma comes last: between semicolons or tabs, it is a decimal mark.
    separator = next((mark for mark in ";\t|" if usual_width(rows(text[:200_000], mark)) > 1), ",")
    found = rows(text, separator)
    width = usual_width(found)
    start = next((line for line, row in found.items() if sum(map(bool, row)) >= width - 1 + (width < 3)), None)
    if start is None:
        raise DataError(f"{path} is empty.")
    kept = {line: row for line, row in found.items() if line >= start}
    dotted = [cell for row in list(kept.values())[1:] for cell in row if "." in cell] if separator == ";" else []
    if dotted and all(re.fullmatch(r"-?[1-9]\d{0,2}(\.\d{3})+", cell) for cell in dotted):
        raise DataError(
            f"In {path}, the point in {dotted[0]!r} could mark decimals or thousands. Save it without thousands "
            "separators, or with commas between the columns."
        )
    widest = max(map(len, kept.values()))
    frame = pd.DataFrame([row + [""] * (widest - len(row)) for row in kept.values()], index=list(kept), dtype=str)
    frame = frame.loc[:, (frame != "").any()]
    header = frame.iloc[0]
    if pd.to_numeric(header.str.replace(",", "."), errors="coerce").notna().all():
        if list(header) != [str(index) for index in range(len(header))]:  # pandas' default column names
            return frame.set_axis(range(frame.shape[1]), axis=1)
    elif header.iloc[0] == "":  # The row numbers that pandas and R write first.
        frame, header = frame.iloc[:, 1:], header.iloc[1:]
    if (header == "").any():
        raise DataError(f"{path} has values in a column with no name. Check the separators from line {start} on.")
    return frame.iloc[1:].set_axis(list(header), axis=1)


def without_labels(frame: Any, label_column: str | None) -> tuple[Any, np.ndarray | None]:
    """The table's other columns, and its labels if it has any."""
    if frame.columns.has_duplicates:
        raise DataError(f"The table has two columns called {frame.columns[frame.columns.duplicated()][0]!r}.")
    spelled = {str(name).strip().lower(): name for name in frame.columns}
    wanted = [label_column.strip().lower()] if label_column else list(LABEL_COLUMNS)
    if "x" in spelled and not label_column:  # Beside an x, a y is a coordinate.
        wanted.remove("y")
    matches = [spelled[name] for name in wanted if name in spelled]
    if label_column and not matches:
        raise unknown("label column", label_column, map(str, frame.columns))
    if len(matches) > 1:
        raise DataError(f"Either {matches[0]!r} or {matches[1]!r} could hold the labels. Name one with --label.")
    return (frame.drop(columns=matches), frame[matches[0]].to_numpy()) if matches else (frame, None)


def table_numbers(frame: Any) -> np.ndarray:
    """The cells as numbers. An empty cell is NaN; other text is an error."""
    import pandas as pd

    if isinstance(frame, pd.Series):
        frame = frame.to_frame()
    columns = {name: frame[name] for name in frame.columns}
    texts = {name: cells.astype(str) for name, cells in columns.items() if not pd.api.types.is_numeric_dtype(cells)}
    every = pd.concat(texts.values()) if texts else pd.Series(dtype=str)
    commas = every[every.str.contains(",", regex=False)]
    # "1,234" alone could be either. One cell such as "0,5" or "1,25" settles it.
    settled = not commas.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?").all()
    decimal_comma = settled and not every.str.contains(".", regex=False).any()
    for name, cells in texts.items():
        spelled = cells.str.lower().replace({"true": "1", "false": "0"})
        columns[name] = pd.to_numeric(spelled.str.replace(",", ".") if decimal_comma else spelled, errors="coerce")
        unread = columns[name].isna() & spelled.notna() & ~spelled.isin(["", "nan", "na", "n/a", "null"])
        if unread.any():
            raise DataError(
                f"Row {unread.idxmax()}, column {name!r} holds {cells[unread].iloc[0]!r}, which is not a plain number. "
                "Remove units and thousands separators, drop the column, or name it with --label."
            )
    return pd.DataFrame(columns).to_numpy(np.float64, na_value=np.nan)
