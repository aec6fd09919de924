"""The arguments of `lesions`."""

from nnunet_meta.cli.common import Subcommands, add_command, add_json


def add_commands(subcommands: Subcommands) -> None:
    lesions = add_command(
        subcommands,
        "lesions",
        "detect hyperintense brain lesions by thresholding, and measure their volume in ml",
        "nnunet_meta.commands.lesions:lesions",
        "nnunet_meta.apps.lesions.interface:format_lesion_result",
    )
    add = lesions.add_argument
    add("-i", dest="input", metavar="PATH", help="FLAIR volume, or a directory of them")
    add("-o", dest="output", metavar="DIR", help="output directory for the masks, volumes.csv and lesions.csv")
    add("-d", dest="dataset", metavar="ID", help="tune --factor on this dataset's training cases")
    add(
        "--factor",
        type=float,
        metavar="K",
        help="threshold at mean + K SD "
        "(default: tuned with -d, else {nnunet_meta.apps.lesions.interface:DEFAULT_FACTOR})",
    )
    add("--channel", type=int, metavar="N", help="channel of CASE_NNNN files (default: FLAIR with -d, else the first)")
    add("--brain-masks", metavar="PATH", help="brain mask, or a directory with one per case (default: extracted)")
    add("--opening", type=int, metavar="PIXELS", help="radius of the in-plane morphological opening")
    add("--overwrite", action="store_true", help="replace the masks and tables in -o")
    add_json(lesions)
