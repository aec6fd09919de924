"""The options and the result of `fuse learn`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import AfterValidator, Field, model_validator

from nnunet_meta.options import DEFAULT_PLANS_NAME
from nnunet_meta.utils.validation import Seed, StrictModel

UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser())]


class LearningOptions(StrictModel):
    inputs: list[Path]
    output: UserPath
    folds: list[Annotated[int, Field(ge=0)]] | None
    dataset: int | str | None
    reference: UserPath | None
    groups: str | Path | None
    best: Annotated[int, Field(ge=2, le=20)] | None
    name: str
    configuration: str | None
    device: Literal["cpu", "cuda", "mps"] | None
    sampler: str
    trials: Annotated[int, Field(ge=2, le=2000)]
    seed: Seed
    overwrite: bool

    @model_validator(mode="after")
    def _check_member_selection(self) -> Self:
        if bool(self.inputs) == bool(self.best) or (self.best and self.dataset is None):
            raise ValueError("select the members either with -i DIR ..., or with -d ID --best N")
        if self.inputs and (self.name != DEFAULT_PLANS_NAME or self.configuration or self.device):
            raise ValueError("--name, -c and --device require --best, and do not apply to -i")
        return self


class FitEvidence(TypedDict):
    keeps_equal_weights: bool
    held_out: Mapping[str, Any]
    """The fields of `DiceComparison`, for the fitted rule against equal weights."""
    knows_patients: bool
    member_dice: list[float]
    sampler: str
    trials: int
    seed: int


class LearningResult(TypedDict):
    """The content of the ensemble's file, then its path and the commands that apply it."""

    format: int
    members: list[Mapping[str, Any]]
    labels: str
    thresholds: dict[str, float]
    smallest_lesion: float
    evidence: FitEvidence
    file: str
    commands: list[str]
