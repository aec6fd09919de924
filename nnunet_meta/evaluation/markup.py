"""Renders lines and tables as plain text, Markdown or LaTeX. All content is literal text, and is escaped."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self

from nnunet_meta.evaluation.tables import Row, format_table

type Markup = Literal["text", "markdown", "latex"]

# An underscore between two alphanumeric characters never starts emphasis.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # At the start of a row, these would be read as an argument of the preceding line break.
    | {character: f"{{{character}}}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Table(NamedTuple):
    rows: Sequence[Sequence[str]]
    """The first is the header."""
    text_columns: int = 1
    """The number of left-aligned columns. The others are right-aligned."""

    @classmethod
    def from_records(cls, records: Sequence[Row]) -> Self:
        """Fractions get four significant digits, and a missing value a dash."""
        columns = list(dict.fromkeys(column for record in records for column in record))
        is_text = [isinstance(records[0].get(column), str) for column in columns]
        rows = [[_format_cell(record.get(column)) for column in columns] for record in records]
        return cls([columns, *rows], [*is_text, False].index(False))


type Block = str | Table


def render_blocks(blocks: Iterable[Block], markup: Markup) -> str:
    """Each string is a line of plain text, or else a paragraph."""
    if markup == "text":
        return "\n".join(block if isinstance(block, str) else _render_text_table(block) for block in blocks).rstrip()
    escape, render_table = _RENDERERS[markup]
    return "\n\n".join(escape(block) if isinstance(block, str) else render_table(block) for block in blocks if block)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:#.4g}" if abs(value) < 100 else f"{value:.1f}"
    return "-" if value is None else str(value)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    # Consecutive hyphens would form a dash.
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX_ESCAPES))


def _render_text_table(table: Table) -> str:
    return format_table(table.rows, text_columns=table.text_columns)


def _render_markdown_table(table: Table) -> str:
    header, *body = (list(map(_escape_markdown, row)) for row in table.rows)
    alignments = [":--" if index < table.text_columns else "--:" for index in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *body))


def _render_latex_table(table: Table) -> str:
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in table.rows)
    alignments = ("l" * table.text_columns).ljust(len(table.rows[0]), "r")
    lines = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join(
        [r"% Requires \usepackage{booktabs}", rf"\begin{{tabular}}{{{alignments}}}", *lines, r"\end{tabular}"]
    )


_RENDERERS = {"markdown": (_escape_markdown, _render_markdown_table), "latex": (_escape_latex, _render_latex_table)}
