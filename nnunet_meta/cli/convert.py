"""The arguments of `convert` and `submission`."""

from argparse import ArgumentParser

from nnunet_meta.cli.common import MULTIPLE, Subcommands, add_command, add_groups
from nnunet_meta.data.conversion.defaults import DEFAULT_CROP_SIDE_MM


def add_commands(subcommands: Subcommands) -> None:
    convert = add_command(
        subcommands,
        "convert",
        "convert a download to an nnU-Net raw dataset, split by patient",
        "nnunet_meta.commands.convert:convert",
    )
    add = convert.add_argument
    add("kind", metavar="KIND", help="brats, busi, fbts, isic, lidc, luna16, lungs2d, msd, pairs, ph2 or wmh")
    add("source", metavar="SRC", help="source directory, zip file or tar archive")
    add(
        "-d",
        dest="dataset_id",
        type=int,
        required=True,
        metavar="ID",
        help="dataset ID; unused, except with -o or --test-set",
    )
    add("--name", help="dataset name, after the ID")
    add(
        "--test-fraction",
        type=float,
        metavar="F",
        help="fraction of patients to hold out (default: "
        "{nnunet_meta.data.conversion.defaults:DEFAULT_TEST_FRACTION}, or none if the source has a labelled test set)",
    )
    add("--skip-bad", action="store_true", help="skip cases with invalid files, and record them")
    add(
        "--overwrite",
        action="store_true",
        help="replace the raw dataset with this ID, or the output of -o or --test-set",
    )
    add("-o", dest="output", metavar="DIR", help="write only the images there, as input for the models of dataset -d")
    add("--test-set", metavar="NAME", help="add the labelled cases to dataset -d as an external test set")
    add("--new-patients", action="store_true", help="with --test-set: equal patient IDs denote different people")
    _add_public_dataset_options(convert)
    _add_pairs_options(convert)

    submission = add_command(
        subcommands,
        "submission",
        "convert BraTS predictions to the label values and file names of their year",
        "nnunet_meta.commands.submission:submission",
    )
    submission.add_argument("-i", dest="predictions", required=True, metavar="DIR", help="prediction directory")
    submission.add_argument("-o", dest="output", required=True, metavar="DIR", help="new output directory")


def _add_public_dataset_options(convert: ArgumentParser) -> None:
    add = convert.add_argument_group("brats").add_argument
    add("--modality", help="keep one channel: t1, t1ce, t2 or flair")
    add("--whole-tumour", "--whole-tumor", action="store_true", help="write one label instead of three regions")
    add("--grade", help="keep one grade: HGG or LGG (2017 to 2020)")

    add = convert.add_argument_group("fbts").add_argument
    add("--classes", action="store_true", help="write one label for each of the three tumour classes")
    add("--official-folds", action="store_true", help="use the folds of cvind.mat, which split some patients")

    add = convert.add_argument_group("lidc").add_argument
    add("--annotations", metavar="PATH", help="directory or archive of the XML files, if outside SRC")
    add(
        "--agreement",
        type=float,
        metavar="F",
        help="minimum fraction of a nodule's readers who mark a voxel "
        "(default: {nnunet_meta.data.conversion.defaults:DEFAULT_AGREEMENT})",
    )
    add(
        "--min-readers",
        type=int,
        metavar="N",
        help="minimum number of readers per nodule "
        "(default: {nnunet_meta.data.conversion.defaults:DEFAULT_MIN_READERS})",
    )
    add(
        "--crops",
        type=float,
        nargs="?",
        const=DEFAULT_CROP_SIDE_MM,
        metavar="MM",
        help=f"crop a cube around each nodule (default side: {DEFAULT_CROP_SIDE_MM})",
    )
    add("--slices", action="store_true", help="write a 2D case for each slice through a nodule")
    add("--fill-gaps", action="store_true", help="fill gaps in a DICOM series with the nearest slices")


def _add_pairs_options(convert: ArgumentParser) -> None:
    pairs = convert.add_argument_group("pairs")
    add = pairs.add_argument
    add("--images", **MULTIPLE, metavar="PATTERN", help="one path pattern per channel, e.g. 'scans/{case}.png'")
    add("--masks", metavar="PATTERN", help="path pattern of the masks, e.g. 'masks/{case}.png'")
    add("--channels", **MULTIPLE, metavar="NAME", help="channel names; a CT channel must be named CT")
    add("--series", **MULTIPLE, metavar="TEXT", help="description, modality or number of each channel's DICOM series")
    add("--register", action="store_true", help="register each channel rigidly to the first")
    add("--labels", **MULTIPLE, metavar="NAME[=VALUE]", help="label names, e.g. liver tumour, or lesion=255")
    add("--colour", "--color", nargs="+", metavar="MODE", help="grey or rgb (default: as stored)")
    add_groups(pairs)
