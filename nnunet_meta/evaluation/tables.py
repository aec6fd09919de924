"""Text tables and CSV files."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunet_meta.outputs.staging import stage_file

Row = Mapping[str, object]
FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with stage_file(path) as staged, staged.open("w", newline="", encoding="utf-8", errors="replace") as stream:
        lines: list[Iterable[object]] = [columns, *(map(row.get, columns) for row in rows)]
        csv.writer(stream).writerows(map(_escape_formula, cells) for cells in lines)


def _escape_formula(cell: object) -> object:
    """Without the apostrophe, a spreadsheet would evaluate a name such as `=1+1`."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES) else cell


def flatten_intervals(test: Mapping[str, Any]) -> dict[str, object]:
    """Replaces a paired test's intervals with a column for each bound."""
    row = dict(test)
    for name in ("interval", "t_interval"):
        row[f"{name}_low"], row[f"{name}_high"] = row.pop(name) or (None, None)
    return row


def format_table(rows: Sequence[Sequence[str]], *, text_columns: int = 1) -> str:
    """The first `text_columns` columns are left-aligned, and the others right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = ["<" if index < text_columns else ">" for index in range(len(widths))]
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    )


def format_cohort_size(case_count: int, patient_count: int | None) -> str:
    text = f"{case_count} case{'s' * (case_count != 1)}"
    if patient_count is None:
        return f"{text}, by case; patients unknown"
    return f"{text} of {patient_count} patient{'s' * (patient_count != 1)}, by patient"


def format_p_value(p_value: float | None) -> str:
    return "-" if p_value is None else "<0.0001" if p_value < 1e-4 else f"{p_value:.4f}"
