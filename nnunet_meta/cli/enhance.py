"""The arguments of `enhance`."""

from nnunet_meta.cli.common import MULTIPLE, Subcommands, add_command, add_command_group, add_json, add_seed


def add_commands(subcommands: Subcommands) -> None:
    actions = add_command_group(subcommands, "enhance", "equalise, fuse or upscale scans")
    equalise = add_command(
        actions,
        "equalise",
        "equalise histograms, with parameters from particle swarm optimization",
        "nnunet_meta.commands.enhance:equalise",
        "nnunet_meta.apps.enhancement.results:format_enhancement_result",
    )
    fuse = add_command(
        actions,
        "fuse",
        "take each 8x8 block from the sharpest of several registered images",
        "nnunet_meta.commands.enhance:fuse",
        "nnunet_meta.apps.enhancement.results:format_enhancement_result",
    )
    train = add_command(
        actions,
        "train",
        "train the super-resolution network on high-resolution scans",
        "nnunet_meta.commands.enhance:train",
        "nnunet_meta.apps.enhancement.results:format_training_result",
    )
    upscale = add_command(
        actions,
        "upscale",
        "increase the in-plane resolution with a trained network",
        "nnunet_meta.commands.enhance:upscale",
        "nnunet_meta.apps.enhancement.results:format_enhancement_result",
    )

    fuse.add_argument("-i", dest="images", required=True, **MULTIPLE, metavar="PATH", help="images or directories")
    for parser in (equalise, train, upscale):
        parser.add_argument("-i", dest="images", required=True, metavar="PATH", help="input image or directory")
    for parser in (equalise, fuse, upscale):
        parser.add_argument("-o", dest="output", required=True, metavar="PATH", help="output image or directory")
        parser.add_argument("--reference", "-r", metavar="PATH", help="reference for PSNR, SSIM, UQI and MSE")

    train.add_argument("-o", dest="output", required=True, metavar="FILE", help="output model, a JSON file")
    train.add_argument("--scale", type=int, metavar="N", help="upscaling factor: 2, 3 or 4")
    train.add_argument("--epochs", type=int, metavar="N", help="number of epochs")
    add_seed(train)
    upscale.add_argument("-m", dest="model", required=True, metavar="FILE", help="model from 'enhance train'")
    upscale.add_argument(
        "--threshold", type=float, metavar="F", help="minimum SD of a patch for the network, relative to the scan's SD"
    )
    for parser in (equalise, fuse, train, upscale):
        parser.add_argument("--overwrite", action="store_true", help="replace the output")
        add_json(parser)
