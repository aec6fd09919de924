"""The arguments of `evaluate`, `compare` and `report`."""

from argparse import ArgumentParser

from nnunet_meta.cli.common import (
    MULTIPLE,
    Subcommands,
    add_command,
    add_configuration,
    add_dataset,
    add_device,
    add_groups,
    add_json,
    add_name,
    add_storage,
)


def add_commands(subcommands: Subcommands) -> None:
    evaluate = add_command(
        subcommands,
        "evaluate",
        "score predicted masks: overlap, surface distances, lesion detection and AUC",
        "nnunet_meta.commands.evaluate:evaluate",
        "nnunet_meta.evaluation.formatting:format_evaluation",
    )
    evaluate.add_argument("reference", metavar="REF", help="directory of reference masks")
    evaluate.add_argument("prediction", metavar="PRED", help="directory of predicted masks, or a model directory")
    _add_scoring_options(evaluate, "metrics, e.g. dice hd95 (default: all)")

    compare = add_command(
        subcommands,
        "compare",
        "test the differences between models, paired by patient",
        "nnunet_meta.commands.compare:compare",
        "nnunet_meta.evaluation.formatting:format_comparison",
    )
    add = compare.add_argument
    add("folders", nargs="+", metavar="DIR", help="prediction or model directories, the baseline first")
    add(
        "--vs",
        dest="versus",
        nargs="+",
        action="append",
        metavar="DIR",
        help="one recipe's runs with different seeds; the positional directories are then the baseline's runs",
    )
    add("--reference", "-r", metavar="REF", help="directory of reference masks (default: the dataset's)")
    add("--per-label", action="store_true", help="compare each label instead of the mean over labels")
    add("--all-pairs", action="store_true", help="compare every pair of directories")
    _add_scoring_options(compare, "metrics, e.g. dice hd95")

    report = add_command(
        subcommands,
        "report",
        "write the HTML report of a running or finished search",
        "nnunet_meta.commands.report:report",
    )
    for add_argument in (add_dataset, add_configuration, add_name, _add_subgroup_options, add_device, add_storage):
        add_argument(report)
    add = report.add_argument
    add("-o", dest="output", metavar="PATH", help="HTML file or directory (default: the search directory)")
    add("--no-pictures", dest="pictures", action="store_false", help="omit scans, case names and patient IDs")
    add("--overwrite", action="store_true", help="replace the report at -o")


def _add_subgroup_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--by", **MULTIPLE, metavar="KEY", help="subgroups: grade, site, class, size, or a column, e.g. age=40,60")
    add("--table", metavar="CSV", help="columns for --by, with a row for each case or patient")


def _add_scoring_options(parser: ArgumentParser, metrics_help: str) -> None:
    add = parser.add_argument
    add("-d", dest="dataset", metavar="ID", help="dataset ID or name (default: inferred from the directories)")
    add("-f", dest="folds", type=int, **MULTIPLE, metavar="FOLD", help="folds of a model directory (default: all)")
    add("--metrics", **MULTIPLE, metavar="NAME", help=metrics_help)
    add("--labels", **MULTIPLE, metavar="LABEL", help="labels and regions to score, e.g. 1 whole=1,2 ignore=3")
    add("--only-predicted", action="store_true", help="skip references that have no prediction")
    add("--protocol", help="a challenge's definitions: wmh, brats, brats2023, brats2023-men or brats2023-met")
    add("--tolerance", type=float, metavar="MM", help="tolerance of the surface Dice, nsd")
    add_groups(parser)
    _add_subgroup_options(parser)
    add("--csv", "-o", metavar="FILE", help="also write the results as CSV")
    add("--overwrite", action="store_true", help="replace the CSV file")
    add_json(formats := parser.add_mutually_exclusive_group())
    for markup, name in (("latex", "LaTeX"), ("markdown", "Markdown")):
        formats.add_argument(
            f"--{markup}", dest="markup", action="store_const", const=markup, help=f"print the tables as {name}"
        )
