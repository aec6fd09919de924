"""Reads grade, age, survival and resection status from BraTS's tables or a user's."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import map_collecting_errors
from nnunet_meta.io.table import Row, Table, is_blank
from nnunet_meta.utils.filesystem import JsonDict

UNMATCHED_ROWS_NOTE = "has rows without a scan"
_STATUS_HINT = re.compile(
    r"alive|living|censor|death|dead|died|deceased|vital|outcome|event|storben|sterbe|\b(dod|awd|ned|ltfu)\b", re.I
)
_COVARIATE_HEADING = re.compile(
    r"(sex|gender|race|ethnicity|site|cent(er|re)|hospital|institution|scanner|(who\W*)?grade|stage|histology"
    r"|diagnosis|location|side|idh\d?|mgmt|1p\W?19q|kps|karnofsky|ecog)(?![a-z])",
    re.I,
)
MAX_STATUS_CODE_COUNT = 8
GRADES = ("HGG", "LGG")
RESECTIONS = {"GTR": r"gtr|gross\W*total.*", "STR": r"str|sub\W*total.*", "biopsy": r"biopsy"}
MAX_AGE_YEARS = 130
DAYS_PER_MONTH = 30
_YES = r"1([.,]0+)?|y|yes|true|j|ja|wahr|oui|vrai|s[ií]|sì|sim"
_NO = r"0([.,]0+)?|n|no|false|nein|nee|falsch|non|faux|não"
# NED: no evidence of disease. AWD: alive with disease. LTFU: lost to follow-up.
_ALIVE = (
    r"alive(\W+(with|without|no|and well|free|ned)\b.*)?|living|censored|lost\b.*|no evidence of disease"
    r"|a?ned|awo?d|lt?fu|ltf|lebt|lebend|am leben|zensiert|vivante?|viv[oa]"
)
# DOD: dead of disease. DOC: dead of other causes. DWD: dead with disease.
_DEAD = (
    r"(dead|died|death|deceased)(\W+(of|from|with|without|due to)\b.*)?|expired"
    r"|dod|doo?c|dwo?d|tot|(ver|ge)storben|d[ée]c[ée]d[ée]e?|(muert|fallecid|decedut)[oa]"
)

type Parsers = dict[int, ColumnParser]


class ColumnParser(NamedTuple):
    variable: str
    parse: Callable[[str], JsonDict | None]  # returns None for an invalid cell
    expected: str  # describes a valid cell in error messages


class ClinicalTableSummary(NamedTuple):
    variables: set[str]  # those that have a column
    unmatched_names: list[str]  # of the rows that match no case


def read_clinical_table(
    table: Table, source: object, details: Mapping[str, JsonDict], variables: set[str]
) -> ClinicalTableSummary:
    """Adds `variables` to each case's `details`. `alive` is false only for a known death."""
    header_index, parsers = _find_header_row(table)
    parsers = {index: parser for index, parser in parsers.items() if parser.variable in variables}
    if not parsers:
        return ClinicalTableSummary(set(), [])
    headings, present = table.header_rows[header_index], {parser.variable for parser in parsers.values()}
    for variable in sorted(present - {"status"}):
        if len(names := [f"'{headings[i]}'" for i, parser in parsers.items() if parser.variable == variable]) > 1:
            raise UserError(f"{source}: {' and '.join(names)} could each be the {variable}. Keep one of these columns")
    if "survival" in present and "status" not in present:
        parsers |= _infer_status_columns(table, source, headings, parsers)
    # A follow-up time does not imply a death.
    implies_death = all(it.variable != "status" and "follow" not in headings[i].lower() for i, it in parsers.items())

    def read_cell(case: str, parser: ColumnParser, cell: str) -> None:
        if (values := parser.parse(cell)) is None:
            raise UserError(f"{source}: {case} has '{cell}', which is not {parser.expected}")
        if parser.variable == "survival" and implies_death:
            values = {"alive": False} | values
        for key, value in values.items():
            if details[case].setdefault(key, value) != value:
                raise UserError(f"{source}: {case} has the {key} {value} here, and {details[case][key]} elsewhere")

    cells = [(case, it, row[i]) for case, row in table.case_rows if case in details for i, it in parsers.items()]
    map_collecting_errors(lambda cell: read_cell(*cell), [cell for cell in cells if not is_blank(cell[2])])
    other_rows = [*table.header_rows[header_index:], *table.unmatched_rows]
    unmatched = {row[table.case_column] for row in other_rows if row != headings and any(row[i] for i in parsers)}
    unmatched |= {case for case, _ in table.case_rows if case not in details}
    return ClinicalTableSummary(present, sorted(name for name in unmatched if not is_blank(name)))


def _find_header_row(table: Table) -> tuple[int, Parsers]:
    """The last of the rows with the most known headings, as a title above it can contain the same words."""

    def find_parsers(row: Row) -> Parsers:
        return {i: it for i, cell in enumerate(row) if i != table.case_column and (it := _find_parser(cell))}

    def rank_row(candidate: tuple[int, Parsers]) -> tuple[int, int]:
        # 'alive' and 'dead' also occur as values, in the rows of patients without a scan.
        return len({parser.variable for parser in candidate[1].values()} - {"status"}), candidate[0]

    return max(enumerate(map(find_parsers, table.header_rows)), key=rank_row, default=(0, {}))


def _infer_status_columns(table: Table, source: object, headings: Row, parsers: Parsers) -> Parsers:
    """Ignoring a status column with an unknown heading would count the living patients as deaths."""
    unparsed = {
        index: cells
        for index in range(len(headings))
        if index not in (*parsers, table.case_column)
        and (cells := [row[index] for _, row in table.case_rows if not is_blank(row[index])])
    }
    if status_columns := [index for index, cells in unparsed.items() if any(map(_parse_status_text, cells))]:
        return dict.fromkeys(status_columns, _STATUS_PARSER)
    for index, cells in unparsed.items():
        if _is_possible_status_column(headings[index], cells, len(table.case_rows)):
            raise UserError(
                f"{source}: cannot determine whether the column '{headings[index]}' is the vital status. "
                "If so, name it 'dead' or 'alive'. If not, remove it, or add a column 'dead' of 1 and 0"
            )
    return {}


def _is_possible_status_column(heading: str, cells: list[str], row_count: int) -> bool:
    """True unless it is evidently something else, as codes can be in any language. `cells` excludes blank ones."""
    if any(map(_STATUS_HINT.search, [heading, *cells])):
        return True
    if _find_parser(heading) or _COVARIATE_HEADING.match(heading):
        return False
    has_few_values = len({cell.casefold() for cell in cells}) <= MAX_STATUS_CODE_COUNT
    numbers = list(map(_parse_number, cells))
    if None not in numbers and not (has_few_values and any(number in range(10) for number in numbers)):
        # A year of death is numeric too, and is blank for the living.
        return len(cells) < row_count and all(number in range(1900, 2200) for number in numbers)
    return has_few_values or len(cells) < row_count


def _parse_number(cell: str) -> float | None:
    # Ages and months are below 1000, so a comma is a decimal separator.
    is_number = re.fullmatch(r"\d{1,9}([.,]\d*)?([eE][+-]?\d{1,2})?", cell)
    return float(cell.replace(",", ".")) if is_number else None


def _parse_grade(cell: str) -> JsonDict | None:
    return {"grade": cell.upper()} if cell.upper() in GRADES else None


def _parse_age(cell: str) -> JsonDict | None:
    years = _parse_number(cell)
    return {"age": years} if years is not None and years < MAX_AGE_YEARS else None


def _parse_days(cell: str) -> JsonDict | None:
    """For a living patient, the days until the last contact."""
    if alive := re.fullmatch(r"alive(?:\s*\((\d{1,9})\s+days?\s+later\))?", cell, re.I):
        return {"alive": True} | ({"survival_days": int(alive[1])} if alive[1] else {})
    # Days are integers, so a separator before three digits groups thousands. Only '1.000' is ambiguous.
    days = re.fullmatch(r"(\d{1,9})(?:[.,]0{1,2})?|([1-9][,.'\u2019\s](?!000)\d{3})", cell)
    return {"survival_days": int(re.sub(r"\D", "", days[1] or days[2]))} if days else None


def _parse_duration(days_per_unit: int, cell: str) -> JsonDict | None:
    if (time := _parse_number(cell)) is not None:
        return {"survival_days": round(time * days_per_unit, 6)}
    return _parse_days(cell) if cell.lower().startswith("alive") else None


def _parse_resection(cell: str) -> JsonDict | None:
    return next(({"resection": name} for name, words in RESECTIONS.items() if re.fullmatch(words, cell, re.I)), None)


def _parse_status_text(cell: str) -> JsonDict | None:
    # Cancer registries put a code before the word, as in 1:DECEASED.
    status = re.fullmatch(rf"(?:\d\s*[:=-]\s*)?(?:(?P<alive>{_ALIVE})|{_DEAD})\.?", cell, re.I)
    return {"alive": bool(status["alive"])} if status else None


def _parse_status(yes_is_alive: bool, cell: str) -> JsonDict | None:
    if answer := re.fullmatch(f"(?P<yes>{_YES})|{_NO}", cell, re.I):
        return {"alive": bool(answer["yes"]) == yes_is_alive}
    return _parse_status_text(cell)


_STATUS_PARSER = ColumnParser(
    "status",
    _parse_status_text,
    "'alive', 'dead' or a code such as NED or DOD. For 1 and 0 or yes and no, name its column 'dead' or 'alive'",
)
_ALIVE_PARSER = ColumnParser("status", partial(_parse_status, True), "1, 0, 'alive' or 'dead'")
_DEAD_PARSER = _ALIVE_PARSER._replace(parse=partial(_parse_status, False))
_RESECTION_PARSER = ColumnParser("resection", _parse_resection, "GTR, STR, biopsy or NA")
_TIME = (
    r"(?!.*(free|progress|class|group|categ|date))(?=.*survival|os\b|time\b(?! to (?!death))|.*to death|.*follow ?up)"
)
_DAYS_PER_UNIT = {"week": 7, "month": DAYS_PER_MONTH, "year": 12 * DAYS_PER_MONTH}
# The first pattern that matches the start of the normalized heading is used.
_PARSERS_BY_HEADING = {
    r"grade$": ColumnParser("grade", _parse_grade, "HGG or LGG"),
    r"(patient )?age\b(?! (group|class|at death))": ColumnParser("age", _parse_age, "an age in years"),
    r"(?!.*(survival|days|date)).*resection|eor$": _RESECTION_PARSER,
    r"(is |still )?(alive|living|censored|lebt|lebend|zensiert)( at [a-z ]+)?$": _ALIVE_PARSER,
    r"(is |os |survival |death )?(dead|died|death|deceased|event)( observed)?$"
    r"|(1 dead 0 alive|tod|tot|verstorben)$": _DEAD_PARSER,
    r"((vital|survival|os|patient|last|known|current|follow ?up) ?)*(status|censor(ing)?)( at .*)?$": _STATUS_PARSER,
    **{
        rf"{_TIME}.*({unit}|\b{unit[:2]}s?$|\b{unit[0]}$)": ColumnParser(
            "survival", partial(_parse_duration, days), f"a number of {unit}s"
        )
        for unit, days in _DAYS_PER_UNIT.items()
    },
    rf"{_TIME}|days$": ColumnParser("survival", _parse_days, "a whole number of days, or 'ALIVE (n days later)'"),
}


def _find_parser(heading: str) -> ColumnParser | None:
    words = " ".join(re.findall(r"[^\W_]+", heading.lower()))
    return next((parser for pattern, parser in _PARSERS_BY_HEADING.items() if re.match(pattern, words)), None)
