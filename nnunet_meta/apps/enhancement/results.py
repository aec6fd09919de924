"""The results of `enhance`, which are also its JSON output, and their text."""

import shlex
from pathlib import Path
from typing import NotRequired, TypedDict

from nnunet_meta.evaluation.tables import format_table

type Metrics = dict[str, float | None]

_METRIC_FORMATS = {"psnr": ".2f", "ssim": ".4f", "uqi": ".4f", "mse": ".5g"}


class ImageResult(TypedDict):
    output: str
    settings: NotRequired[dict[str, float]]
    scores: NotRequired[dict[str, Metrics]]
    """Of the result and of the baseline method, against the reference."""


class EnhancementResult(TypedDict):
    images: dict[str, ImageResult]
    mean: dict[str, Metrics] | None


class SuperResolutionTrainingResult(TypedDict):
    model: str
    scans: int
    examples: int


def format_enhancement_result(result: EnhancementResult) -> str:
    first, *others = (Path(image["output"]) for image in result["images"].values())
    summary = f"Wrote {1 + len(others)} images to {first.parent}" if others else f"Wrote {first}"
    if not result["mean"]:
        return summary
    rows = [
        [
            method,
            *(
                "inf" if metrics[name] is None else format(metrics[name], spec)
                for name, spec in _METRIC_FORMATS.items()
            ),
        ]
        for method, metrics in result["mean"].items()
    ]
    return f"{summary}\n\n" + format_table([["mean" if others else "", "PSNR (dB)", "SSIM", "UQI", "MSE"], *rows])


def format_training_result(result: SuperResolutionTrainingResult) -> str:
    return (
        f"Trained on {result['examples']:,} pixels of {result['scans']} scans.\n"
        f"Next: nnunet-meta enhance upscale -m {shlex.quote(result['model'])} -i SCANS -o OUTPUT"
    )
