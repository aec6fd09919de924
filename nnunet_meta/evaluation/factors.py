"""Assigns cases to subgroups by what `convert` recorded, by a column of a table, or by lesion size."""

import math
import re
from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import quantiles

from nnunet_meta.data.grouping import get_patient
from nnunet_meta.data.patients import Patients, unify_patient_ids
from nnunet_meta.evaluation.aggregation import CohortScores
from nnunet_meta.evaluation.labels import collect_label_values
from nnunet_meta.exceptions import UserError, build_unknown_name_error, format_truncated_list, get_choice
from nnunet_meta.io.formats import MASK_SUFFIXES
from nnunet_meta.io.table import Row, is_blank, read_table
from nnunet_meta.utils.filesystem import read_optional_json

SIZE = "size"
MISSING_GROUP, EMPTY_GROUP = "(missing)", "(empty reference)"
# More distinct numbers than this are a measurement, not codes.
MAX_CODE_COUNT = 10
MAX_GROUP_COUNT = 50
# Blank in a column of numbers, but categories beside "+" or "chemotherapy".
_CATEGORY_NAMES = ("-", "none")

type Subgroups = dict[str, list[str]]
"""The cases of each group, in the order of display."""


@dataclass(frozen=True)
class Factor:
    """One argument of `--by`. A lesion size has no `subgroups`, as it is measured with the scores."""

    name: str
    subgroups: Subgroups | None = None
    limits: Sequence[float] = ()

    def get_subgroups(self, cohort: CohortScores) -> Subgroups:
        if self.subgroups is not None:
            # `cohort` may exclude some of the cases.
            return _drop_empty(
                {name: [it for it in cases if it in cohort.cases] for name, cases in self.subgroups.items()}
            )
        label = self.name.partition(":")[2]
        values = get_choice("label", label, cohort.regions) if label else collect_label_values(cohort.regions)
        sizes = {name: sum(case.reference_sizes.get(it, 0) for it in values) for name, case in cohort.cases.items()}
        if len(units := {case.size_unit for case in cohort.cases.values()}) > 1:
            raise UserError(f"--by {self.name}: the masks' sizes are in {format_truncated_list(units)}. Use one unit.")
        groups = _bin_numbers({case: size for case, size in sizes.items() if size}, self.limits, f" {units.pop()}")
        return _append_remainder(groups, EMPTY_GROUP, sizes)


def has_size_key(keys: Sequence[str]) -> bool:
    """Whether the scorer must measure sizes."""
    return any(re.split("[:=]", key)[0].strip() == SIZE for key in keys)


def read_factors(
    keys: Sequence[str],
    cases: Collection[str],
    patients: Patients | None,
    details_path: Path | None,
    table: Path | None,
) -> list[Factor]:
    """A key is `NAME`, `NAME=LIMIT,...` or `NAME=each`. A column of `table` takes precedence over the record."""
    if table and not keys:
        raise UserError(f"--table {table} needs --by with the name of a column.")
    details = read_optional_json(details_path) if details_path and keys else {}
    header_rows, rows = read_case_rows(table, cases, patients) if table else ([], {})
    recorded = {key for case in cases for key, it in details.get(case, {}).items() if not isinstance(it, list | dict)}
    factors = []
    for key in keys:
        name, _, binning = (part.strip() for part in key.partition("="))
        limits = [] if binning in ("", "each") else _parse_limits(key, binning)
        if (column := _find_column(name, header_rows, table)) is not None:
            cells = {case: _get_cell(table, case, name, rows[case], column) for case in cases}
        elif name.casefold() in recorded:
            cells = {case: str(details.get(case, {}).get(name.casefold(), "")) for case in cases}
        elif has_size_key([key]) and binning != "each":
            factors.append(Factor(name, limits=limits))
            continue
        else:
            headings = min(header_rows, key=_count_empty_cells, default=[])
            error = build_unknown_name_error("--by key", name, {SIZE, *recorded, *filter(None, headings)})
            raise UserError(f"{error}{'' if table else ' For a column of your own table, add --table.'}")
        factors.append(Factor(name, _group_cells(name, cells, limits, is_categorical=binning == "each")))
    if len({factor.name for factor in factors}) < len(factors):
        raise UserError(f"--by {' '.join(keys)} repeats a key. Name each once.")
    return factors


def _parse_limits(key: str, text: str) -> list[float]:
    with suppress(ValueError):
        limits = list(map(float, text.split(",")))
        if all(map(math.isfinite, limits)) and all(low < high for low, high in pairwise(limits)):
            return limits
    raise UserError(f"--by {key}: expected ascending limits, as in age=40,62.5, or 'each' for one group per value.")


def read_case_rows(
    path: Path, cases: Collection[str], patients: Patients | None
) -> tuple[list[Row], dict[str, list[Row]]]:
    """The header rows, and each case's rows. The table names either the cases, also by file name, or their patients."""
    aliases = {case + suffix: case for suffix in (*MASK_SUFFIXES, "") for case in cases}
    attempts: list[tuple[dict[str, str], Patients | None]] = [(aliases, None)]
    attempts += [({(it := get_patient(case, patients)): it for case in cases}, patients)] if patients else []
    errors = []
    for names, owners in attempts:
        try:
            table = read_table(path.expanduser(), names)
        except UserError as error:
            errors.append(error)
            continue
        rows: dict[str, list[Row]] = {}
        for name, row in table.case_rows:
            rows.setdefault(name, []).append(row)
        if not (missing := set(names.values()) - rows.keys()):
            return table.header_rows, {case: rows[get_patient(case, owners)] for case in cases}
        message = f"{path} has no row for {format_truncated_list(missing)}. Add one for each. Its cells may be empty."
        errors.insert(0, UserError(message))
    raise errors[0]


def _find_column(name: str, header_rows: Sequence[Row], source: object) -> int | None:
    """A title, or the row of a case that is not scored, can contain `name` too. The first full row is the header."""
    for row in sorted(header_rows, key=_count_empty_cells):
        columns = [index for index, cell in enumerate(row) if _normalize_heading(cell) == _normalize_heading(name)]
        if len(columns) > 1:
            raise UserError(f"{source} has {len(columns)} columns named '{name}'. Keep one.")
        if columns:
            return columns[0]
    return None


def _count_empty_cells(row: Row) -> int:
    return row.count("")


def _normalize_heading(heading: str) -> list[str]:
    return heading.casefold().replace("_", " ").split()


def _get_cell(source: object, case: str, name: str, rows: Sequence[Row], column: int) -> str:
    if len(cells := {row[column] for row in rows}) > 1:
        raise UserError(f"{source} gives {case} several values of '{name}': {format_truncated_list(cells)}. Keep one.")
    return cells.pop()


def _group_cells(name: str, cells: Mapping[str, str], limits: Sequence[float], *, is_categorical: bool) -> Subgroups:
    known = {case: cell for case, cell in cells.items() if not is_blank(cell)}
    numbers = {case: number for case, cell in known.items() if (number := _parse_number(cell)) is not None}
    if limits or (not is_categorical and len(set(numbers.values())) > MAX_CODE_COUNT):
        for case, cell in known.items():
            # That comma is either a decimal or a thousands separator.
            if case not in numbers or re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
                raise UserError(
                    f"--by {name}: {case} has '{cell}'. Write a number such as 1234.5, leave the cell empty, "
                    f"or pass {name}=each for one group per value."
                )
        return _append_remainder(_bin_numbers(numbers, limits), MISSING_GROUP, cells)
    known |= {case: cell for case, cell in cells.items() if cell.casefold() in _CATEGORY_NAMES}
    # Like IDs, categories that differ only in letter case or in a spreadsheet's zeros are equal.
    categories, groups = unify_patient_ids(known), dict[str, list[str]]()
    for case in sorted(known, key=lambda case: (numbers.get(case, math.inf), categories[case].casefold(), case)):
        groups.setdefault(categories[case], []).append(case)
    if len(groups) > MAX_GROUP_COUNT:
        raise UserError(f"--by {name} has {len(groups)} values, over the limit of {MAX_GROUP_COUNT}. Merge some.")
    return _append_remainder(groups, MISSING_GROUP, cells)


def _parse_number(cell: str) -> float | None:
    with suppress(ValueError):
        return number if math.isfinite(number := float(cell.replace(",", "."))) else None
    return None


def _bin_numbers(numbers: Mapping[str, float], limits: Sequence[float], unit: str = "") -> Subgroups:
    """Each bin includes its upper limit. The default limits are the tertiles, rounded as they are displayed."""
    if not limits and numbers:
        limits = sorted({float(f"{limit:.4g}") for limit in quantiles(numbers.values(), n=3, method="inclusive")})
    texts = [f"{limit:.10g}" for limit in limits]
    names = [f"up to {text}" for text in texts[:1]] + [f"over {low} to {high}" for low, high in pairwise(texts)]
    groups: Subgroups = {name + unit: [] for name in [*names, *(f"over {text}" for text in texts[-1:])]}
    bins = list(groups.values())
    for case, number in sorted(numbers.items()):
        bins[bisect_left(limits, number)].append(case)
    return groups


def _append_remainder(groups: Subgroups, name: str, cases: Collection[str]) -> Subgroups:
    """Adds the unassigned `cases` as the group `name`."""
    remainder = sorted(set(cases).difference(*groups.values()))
    return _drop_empty(groups | {name: remainder})


def _drop_empty(groups: Subgroups) -> Subgroups:
    return {name: cases for name, cases in groups.items() if cases}
