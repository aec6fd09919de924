"""The arguments of `predict` and `export`. The flags are those of `nnUNetv2_predict`."""

from argparse import ArgumentParser

from nnunet_meta.cli.common import MULTIPLE, Subcommands, add_command, add_device


def add_commands(subcommands: Subcommands) -> None:
    predict = add_command(
        subcommands,
        "predict",
        "segment images or DICOM studies: a faster nnUNetv2_predict",
        "nnunet_meta.commands.predict:predict",
        "nnunet_meta.commands.predict:format_prediction",
    )
    add = predict.add_argument
    add("-i", dest="images", required=True, metavar="PATH", help="an image, a DICOM study, or a directory of either")
    add("-o", dest="output", required=True, metavar="DIR", help="output directory")
    add("--series", **MULTIPLE, metavar="TEXT", help="description or modality of each channel's DICOM series")
    add("--format", choices=["native", "dicom-seg", "rtstruct"], help="mask format; native is the model's file ending")
    _add_model_options(predict)
    add_device(predict)
    add("-step_size", type=float, metavar="F", help="sliding window step, as a fraction of the patch size")
    add("--disable_tta", dest="mirroring", action="store_false", help="disable test-time mirroring")
    add(
        "--training-orientation",
        metavar="CODE",
        help="axis codes of the training images, e.g. LPS, if the reader does not reorient (default: detected)",
    )
    add("--save_probabilities", action="store_true", help="also write probabilities, for an ensemble")
    add("--save_uncertainty", action="store_true", help="also write each voxel's uncertainty, to uncertainty/ in -o")
    add("-prev_stage_predictions", dest="previous_stage", metavar="DIR", help="masks of a cascade's previous stage")
    add("--continue_prediction", action="store_true", help="skip cases that have an up-to-date mask")
    add("--overwrite", action="store_true", help="replace the masks that predict wrote in -o")
    add("-num_parts", type=int, metavar="N", help="number of commands to split the cases between")
    add("-part_id", type=int, metavar="I", help="zero-based index of this command")
    add(
        "-npp",
        dest="readers",
        type=int,
        metavar="N",
        help="reader threads (default: {nnunet_meta.commands.predict:DEFAULT_GPU_THREAD_COUNT}, or one on a CPU)",
    )
    add("-nps", dest="writers", type=int, metavar="N", help="writer threads (default: as for -npp)")
    add("--not_on_device", dest="on_device", action="store_false", help="accumulate tiles in host memory")
    add("--disable_progress_bar", dest="progress_bar", action="store_false", help="hide the progress bar")
    add("--verbose", action="store_true", help="print each case's size and time")

    export = add_command(
        subcommands,
        "export",
        "write a model as ONNX, or as a plain nnU-Net model directory",
        "nnunet_meta.commands.export:export",
        "nnunet_meta.commands.export:format_export",
    )
    export.add_argument("-o", dest="output", required=True, metavar="PATH", help="e.g. model.onnx, or a directory")
    export.add_argument("--format", choices=["onnx", "nnunet"], help="output format")
    _add_model_options(export)
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export at -o")


def _add_model_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", dest="dataset", metavar="ID", help="dataset ID or name")
    add("-c", dest="configuration", metavar="CONFIG", help="nnU-Net configuration; required if several have a model")
    add("-tr", dest="trainer", metavar="TRAINER", help="trainer (default: nnU-Net's, or the only one with a model)")
    add("-p", "--name", dest="plans", metavar="PLANS", help="plans (default: nnU-Net's, or the only ones with a model)")
    add("-m", dest="model", metavar="DIR", help="model directory, instead of -d, -c, -tr and -p")
    add("-f", dest="folds", **MULTIPLE, metavar="FOLD", help="folds to ensemble (default: all finished folds)")
    add("-chk", dest="checkpoint", metavar="FILE", help="checkpoint name, with or without .safetensors or .pth")
