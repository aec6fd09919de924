"""`nnunet-meta submission`."""

from pathlib import Path

from nnunet_meta.evaluation.submission import write_submission

__all__ = ["submission"]


def submission(predictions: Path | str, output: Path | str) -> Path:
    """Write BraTS predictions with the label values and file names of their edition.

    Args:
        predictions: A directory of NIfTI masks from a model of `convert brats`. Their names identify the edition.
        output: A new or empty directory.

    Returns:
        The absolute path of `output`.

    Raises:
        UserError: If `output` contains files, or a mask is not named or labeled like a converted BraTS case.
    """
    return write_submission(Path(predictions), Path(output).resolve())
