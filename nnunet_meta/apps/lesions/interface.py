"""The options and the result of `lesions`."""

from pathlib import Path
from typing import Annotated, TypedDict

from pydantic import Field

from nnunet_meta.evaluation.tables import format_table
from nnunet_meta.utils.validation import StrictModel

DEFAULT_FACTOR = 1.7
MAX_FACTOR = 6


class LesionOptions(StrictModel):
    input: Path | None
    output: Path | None
    dataset: int | str | None
    factor: Annotated[float, Field(ge=0, le=MAX_FACTOR)] | None
    channel: Annotated[int, Field(ge=0)] | None
    brain_masks: Path | None
    opening: Annotated[int, Field(ge=0, le=5)]
    overwrite: bool


class LesionLoad(TypedDict):
    lesions: int
    ml: float


class LesionResult(TypedDict):
    factor: float
    training_dice: float | None
    cases: dict[str, LesionLoad]


def format_lesion_result(result: LesionResult) -> str:
    dice = "" if result["training_dice"] is None else f", with a training Dice of {result['training_dice']:.4f}"
    rows = [[case, str(load["lesions"]), f"{load['ml']:.2f}"] for case, load in result["cases"].items()]
    table = "\n" + format_table([["case", "lesions", "ml"], *rows]) if rows else ""
    return f"The factor is {result['factor']:g}{dice}.{table}"
