"""The arguments of `survival`."""

from nnunet_meta.cli.common import (
    MULTIPLE,
    Subcommands,
    add_command,
    add_command_group,
    add_groups,
    add_json,
    add_seed,
)


def add_commands(subcommands: Subcommands) -> None:
    actions = add_command_group(subcommands, "survival", "predict survival classes from tumour masks, for research")
    features = add_command(
        actions,
        "features",
        "write size, shape, location and intensity features of each tumour region",
        "nnunet_meta.commands.survival:features",
        "nnunet_meta.apps.survival.results:format_table_result",
    )
    fit = add_command(
        actions,
        "fit",
        "fit the classifiers, and score them by nested cross-validation",
        "nnunet_meta.commands.survival:fit",
        "nnunet_meta.apps.survival.results:format_fit_result",
    )
    predict = add_command(
        actions,
        "predict",
        "write each scan's survival class and class probabilities",
        "nnunet_meta.commands.survival:predict",
        "nnunet_meta.apps.survival.results:format_table_result",
    )

    for parser in (features, fit, predict):
        add = parser.add_argument
        add("-d", dest="dataset", required=parser is not predict, metavar="ID", help="dataset ID or name")
        add("--masks", **MULTIPLE, metavar="DIR", help="prediction or model directories (default: the reference masks)")
        add("--table", metavar="CSV", help="age, resection and survival (default: the table stored by convert)")
        add("--overwrite", action="store_true", help="replace the output")
        add_json(parser)
    for parser, cases in ((features, "cases"), (predict, "test cases")):
        parser.add_argument("-i", dest="images", metavar="DIR", help=f"input scans (default: the dataset's {cases})")
        parser.add_argument("-o", dest="output", required=True, metavar="CSV", help="output table")

    fit.add_argument("-o", dest="output", metavar="FILE", help="output model (default: in the dataset's results)")
    add_groups(fit)
    fit.add_argument("--sampler", metavar="S", help="any sampler of 'search'")
    fit.add_argument("--trials", type=int, metavar="N", help="number of trials per classifier and fold")
    add_seed(fit)
    predict.add_argument("-m", dest="model", metavar="FILE", help="model file (default: the dataset's model)")
