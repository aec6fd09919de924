"""`nnunet-meta enhance`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nnunet_meta.apps.enhancement.jobs import enhance_images, equalize_scan, fuse_scans, list_images, upscale_scan
from nnunet_meta.apps.enhancement.results import EnhancementResult, SuperResolutionTrainingResult
from nnunet_meta.apps.enhancement.super_resolution import DEFAULT_THRESHOLD, SCALES, SuperResolutionNetwork
from nnunet_meta.exceptions import UserError, build_unknown_name_error, get_choice
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.signatures import has_json_keys

__all__ = ["enhance", "equalise", "fuse", "train", "upscale"]

MAX_EPOCHS = 1000


def enhance(action: str, **options: Any) -> EnhancementResult | SuperResolutionTrainingResult:
    """Call an action of this module by its name.

    Args:
        action: `equalise`, `fuse`, `train` or `upscale`.
        **options: That function's arguments.

    Returns:
        That function's result.

    Raises:
        UserError: If `action` is unknown, or that function raises it.
    """
    actions: dict[str, Callable[..., Any]] = {"equalise": equalise, "fuse": fuse, "train": train, "upscale": upscale}
    return get_choice("action", action, actions)(**options)


def equalise(
    images: Path | str, output: Path | str, *, reference: Path | str | None = None, overwrite: bool = False
) -> EnhancementResult:
    """Equalize each image's histogram, with parameters that a particle swarm optimizes.

    Args:
        images: An image, or a directory of images.
        output: The output image or directory.
        reference: An image or directory against which the results and the inputs are scored.
        overwrite: Replace this action's earlier outputs.

    Returns:
        Each image's output path, parameters and scores, and the mean scores.

    Raises:
        UserError: If an input is invalid, or an output would replace a file.
    """
    return enhance_images("enhance equalise", equalize_scan, [images], output, reference, overwrite)


def fuse(
    images: Sequence[Path | str], output: Path | str, *, reference: Path | str | None = None, overwrite: bool = False
) -> EnhancementResult:
    """Select each 8x8 block from the sharpest of several registered images.

    Args:
        images: Two or more images, or directories whose images are matched by name.
        output: The output image or directory.
        reference: An image or directory against which the results and the inputs' average are scored.
        overwrite: Replace this action's earlier outputs.

    Returns:
        Each image's output path and scores, and the mean scores.

    Raises:
        UserError: If an input is invalid or on another grid, or an output would replace a file.
    """
    if isinstance(images, str | Path) or len(images) < 2:
        raise UserError("Fusion requires two or more images, or two or more directories, after -i.")
    return enhance_images("enhance fuse", fuse_scans, images, output, reference, overwrite)


def train(
    images: Path | str, output: Path | str, *, scale: int = 2, epochs: int = 8, seed: int = 0, overwrite: bool = False
) -> SuperResolutionTrainingResult:
    """Train the super-resolution network on high-resolution scans, and store it.

    Args:
        images: An image, or a directory of images.
        output: The model's JSON file.
        scale: The upscaling factor: 2, 3 or 4.
        epochs: The number of passes over the sampled pixels.
        seed: Seeds the sampling and the training.
        overwrite: Replace an earlier model.

    Returns:
        The model's path, and the numbers of scans and training examples.

    Raises:
        UserError: If an option or image is invalid, the images are too few, or `output` would replace a file.
    """
    if scale not in SCALES:
        raise build_unknown_name_error("--scale", str(scale), map(str, SCALES))
    if not (1 <= epochs <= MAX_EPOCHS and 0 <= seed < 2**31):
        raise UserError(f"--epochs must be in [1, {MAX_EPOCHS}] and --seed in [0, 2^31); got {epochs} and {seed}.")
    keys = ("format", "scale", "layers")
    OutputGuard("enhance train", [images], overwrite, lambda path: has_json_keys(path, *keys)).check_file(Path(output))
    from nnunet_meta.apps.enhancement.training import load_examples, train_network

    paths = list(list_images(Path(images)).values())
    examples = load_examples(paths, scale, seed, images)
    train_network(examples, scale, epochs, seed).save(Path(output))
    return {"model": str(Path(output)), "scans": len(paths), "examples": len(examples[0])}


def upscale(
    images: Path | str,
    output: Path | str,
    *,
    model: Path | str,
    threshold: float = DEFAULT_THRESHOLD,
    reference: Path | str | None = None,
    overwrite: bool = False,
) -> EnhancementResult:
    """Increase each image's in-plane resolution, over the same physical extent.

    Args:
        images: An image, or a directory of images.
        output: The output image or directory.
        model: A file that `train` wrote.
        threshold: The network processes the patches whose standard deviation exceeds this fraction of the scan's.
        reference: An image or directory against which the results and bicubic interpolation are scored.
        overwrite: Replace this action's earlier outputs.

    Returns:
        Each image's output path and scores, and the mean scores.

    Raises:
        UserError: If `threshold`, the model or an input is invalid, or an output would replace a file.
    """
    if not 0 <= threshold < math.inf:
        raise UserError(f"--threshold must be finite and at least 0; got {threshold}.")
    function = partial(
        upscale_scan, network=SuperResolutionNetwork.load(Path(model)), threshold=threshold, source=images
    )
    return enhance_images("enhance upscale", function, [images], output, reference, overwrite)
