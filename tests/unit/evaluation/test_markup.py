import string

import pytest
from markdown_it import MarkdownIt

from nnunet_meta.cli import main
from nnunet_meta.evaluation.markup import Table, render_blocks

NAMES = [string.punctuation, "a|b", r"a\|b", "*a* _b_ a_b __c__", "<script>", "[a](b)", "&amp;", "`a`", "~~a~~", "ö"]


def test_markdown_parser_reads_names_as_literal_text():
    markdown = render_blocks(["* biased", "", Table([["name"], *([name] for name in NAMES), ["a\nb"]])], "markdown")
    tokens = MarkdownIt("js-default", {"html": True}).parse(markdown)
    cells = [child for token in tokens for child in token.children or ()]
    assert [(cell.type, cell.content) for cell in cells] == [
        ("text", text) for text in ("* biased", "name", *NAMES, "a b")
    ]
    assert sum(token.type == "td_open" for token in tokens) == len(NAMES) + 1


def test_latex_escapes_special_characters():
    table = Table([["a_b & c", "95%"], ["[x]*\n--y", r"\input{#$~^<|>}"]])
    assert render_blocks(["50%", table], "latex").splitlines() == [
        r"50\%",
        "",
        r"% Requires \usepackage{booktabs}",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"a\_b \& c & 95\% \\",
        r"\midrule",
        r"{[}x]{*} -{}-y & \textbackslash{}input\{\#\$\textasciitilde{}\textasciicircum{}"
        r"\textless{}\textbar{}\textgreater{}\} \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_table_from_records_rounds_numbers_and_marks_missing_values():
    table = Table.from_records([{"label": "a", "dice": 0.5, "count": 3}, {"label": "b", "hd95": 373.128}])
    assert table == ([["label", "dice", "count", "hd95"], ["a", "0.5000", "3", "-"], ["b", "-", "-", "373.1"]], 1)


@pytest.mark.parametrize(
    ("option", "name", "row_start"), [("--latex", r"a\_1\&b\textbar{}c", ""), ("--markdown", r"a_1\&b\|c", "| ")]
)
def test_evaluate_and_compare_print_markup(masks, capsys, option, name, row_start):
    reference, poor, good = (str(masks[side]) for side in ("ref", "poor", "good"))
    labels = ["--labels", "a_1&b|c=1", option]
    main(["evaluate", reference, good, *labels])
    assert name in (output := capsys.readouterr().out)
    assert f"\n{row_start}hd95 (pixels) " in output
    main(["compare", poor, good, "-r", reference, "--per-label", *labels])
    assert f"\n{row_start}2 vs 1 " in (output := capsys.readouterr().out)
    assert f" dice of {name} " in output
