"""The results of a dry run."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class SearchPlan:
    """How a search will use time and disk space. `str(plan)` is the table that the command prints."""

    name: str
    seconds: float
    """The budget, or the estimated duration if there is none."""
    rungs: list[float]
    """The cumulative training length of a candidate at each rung, in `rung_unit`."""
    rung_unit: Literal["steps", "seconds"]
    max_candidates: int | None
    final_training_seconds: float
    baseline_epochs: int | None
    folds: list[int]
    disk_bytes: int
    summary: str = field(repr=False)

    def __str__(self) -> str:
        return self.summary


@dataclass(frozen=True)
class SubmissionPlan:
    """The SLURM jobs of a search."""

    job_counts: dict[str, int]
    """By stage, in order of execution."""
