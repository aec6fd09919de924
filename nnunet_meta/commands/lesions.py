"""`nnunet-meta lesions`."""

from pathlib import Path

from nnunet_meta.apps.lesions.interface import LesionOptions, LesionResult
from nnunet_meta.exceptions import UserError

__all__ = ["lesions"]


def lesions(
    *,
    input: Path | str | None = None,
    output: Path | str | None = None,
    dataset: int | str | None = None,
    factor: float | None = None,
    channel: int | None = None,
    brain_masks: Path | str | None = None,
    opening: int = 1,
    overwrite: bool = False,
) -> LesionResult:
    """Detect hyperintense brain lesions by a threshold, tune that threshold on a dataset, or both.

    Args:
        input: A FLAIR volume, or a directory of them.
        output: The directory for the masks, `volumes.csv` and `lesions.csv`.
        dataset: The ID or name of a dataset on whose training cases `factor` is tuned.
        factor: The threshold is mean + `factor` SD of the brain. Without it or `dataset`, it is 1.7.
        channel: The channel of files named as in nnU-Net. With `dataset`, it defaults to the FLAIR, or else 0.
        brain_masks: A mask, or a directory with one per case. Defaults to the dataset's masks, or else extraction.
        opening: The in-plane radius of the morphological opening, in pixels.
        overwrite: Replace this command's earlier outputs.

    Returns:
        The factor, its training Dice if it was tuned, and each case's lesion count and volume.

    Raises:
        UserError: If the options conflict, an input is invalid, or an output would replace a file.
    """
    options = LesionOptions.from_arguments(locals(), "lesions")
    if (input is None) != (output is None) or (input is None and dataset is None):
        raise UserError("Specify -i and -o to detect lesions, -d to tune the factor on a dataset, or all three.")
    if dataset is not None and factor is not None:
        raise UserError("-d and --factor are mutually exclusive, as -d tunes the factor. Remove one.")
    from nnunet_meta.apps.lesions.workflow import detect_lesions

    return detect_lesions(options)
