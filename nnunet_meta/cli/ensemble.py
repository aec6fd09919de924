"""The arguments of `fuse`."""

from nnunet_meta.cli.common import (
    MULTIPLE,
    Subcommands,
    add_command,
    add_command_group,
    add_device,
    add_groups,
    add_json,
    add_seed,
)


def add_commands(subcommands: Subcommands) -> None:
    actions = add_command_group(
        subcommands, "fuse", "learn or apply an ensemble's weights, thresholds and minimum lesion size"
    )
    learn = add_command(
        actions,
        "learn",
        "fit an ensemble to validation cases, and write it as JSON",
        "nnunet_meta.commands.fuse:learn",
        "nnunet_meta.commands.fuse:format_learning",
    )
    add = learn.add_argument
    add("-i", dest="inputs", **MULTIPLE, metavar="DIR", help="models validated with --npz, or held-out predictions")
    add("-o", dest="output", metavar="FILE", help="output file")
    add("-f", dest="folds", type=int, **MULTIPLE, metavar="FOLD", help="folds (default: those common to all members)")
    add("-d", dest="dataset", metavar="ID", help="dataset ID or name (default: the members' training dataset)")
    add("--reference", "-r", metavar="REF", help="directory of reference masks (default: the dataset's)")
    add_groups(learn)
    add("--sampler", help="any sampler of 'search'")
    add("--trials", type=int, metavar="N", help="number of trials per fit")
    add_seed(learn)
    add("--overwrite", action="store_true", help="replace the output file, and members from an earlier search")
    add_json(learn)
    add("--best", type=int, metavar="N", help="instead of -i: train a search's N best recipes as the members")
    add("--name", "-p", help="with --best: the search's plans identifier")
    add("-c", dest="configuration", metavar="CONFIG", help="with --best: the search's configuration")
    add_device(learn)

    apply = add_command(
        actions,
        "apply",
        "write an ensemble's masks",
        "nnunet_meta.commands.fuse:apply",
        "nnunet_meta.commands.fuse:format_application",
    )
    add = apply.add_argument
    add(
        "-i",
        dest="inputs",
        required=True,
        **MULTIPLE,
        metavar="DIR",
        help="predictions made with --save_probabilities, in the members' order",
    )
    add("-o", dest="output", required=True, metavar="DIR", help="output directory")
    add("--fusion", metavar="FILE", help="ensemble from 'fuse learn' (default: equal weights)")
    add("--overwrite", action="store_true", help="replace existing masks of the same cases")
