"""Reads delimited text with one row per case. The delimiter and the case column are detected."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.utils.filesystem import read_text

MAX_TABLE_BYTES = 50_000_000
WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".ods")

type Row = list[str]


class Table(NamedTuple):
    header_rows: list[Row]  # all rows above the first case, titles included
    case_rows: list[tuple[str, Row]]
    case_column: int
    unmatched_rows: list[Row]  # below the first case


def read_table(path: Path, cases_by_alias: Mapping[str, str]) -> Table:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise UserError(f"{path} is a workbook. Save it as CSV.")
    if path.is_file() and path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is over {MAX_TABLE_BYTES // 10**6} MB. Remove the unused columns.")
    return parse_table(read_text(path), path, cases_by_alias)


def parse_table(text: str, source: object, cases_by_alias: Mapping[str, str]) -> Table:
    """Aliases match case-insensitively, unless that is ambiguous."""
    folded: dict[str, str] = {}
    for alias, case in cases_by_alias.items():
        folded[alias.casefold()] = case if folded.get(alias.casefold(), case) == case else ""

    def match_cases(rows: list[Row], column: int) -> list[str]:
        return [cases_by_alias.get(row[column]) or folded.get(row[column].casefold(), "") for row in rows]

    try:
        candidates = [_split_rows(text, delimiter) for delimiter in ",;\t| "]
    except csv.Error as error:
        raise UserError(f"{source} is not a table: {error}.") from None
    # The delimiter and column that match the most cases are selected.
    rows, column = max(
        ((rows, column) for rows in candidates for column in range(len(rows[0]) if rows else 0)),
        key=lambda candidate: len(set(match_cases(*candidate)) - {""}),
        default=([], 0),
    )
    matches = list(zip(match_cases(rows, column), rows, strict=True))
    case_rows = [(case, row) for case, row in matches if case]
    if not case_rows:
        examples = format_truncated_list(set(cases_by_alias.values()), 2)
        raise UserError(f"{source} has no column of case names such as {examples}, or no other column.")
    start = matches.index(case_rows[0])
    return Table(rows[:start], case_rows, column, [row for case, row in matches[start:] if not case])


def _split_rows(text: str, delimiter: str) -> list[Row]:
    rows = list(csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True))
    width = max(map(len, rows), default=0)
    return [[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows] if width > 1 else []


def is_blank(cell: str) -> bool:
    return cell.casefold() in ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
