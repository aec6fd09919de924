"""The configuration of a search. Field names are the keys of `search.json`. This module does not import torch."""

from enum import StrEnum
from typing import TYPE_CHECKING

from nnunet_meta.data.patients import has_named_patients
from nnunet_meta.data.splits import Fold
from nnunet_meta.evaluation.labels import MAX_LISTED_LABELS
from nnunet_meta.exceptions import format_truncated_list
from nnunet_meta.recipe.fidelity import Fidelity
from nnunet_meta.recipe.method import DEFAULT_METHOD, load_method
from nnunet_meta.recipe.schema import LENGTH_KEYS, Recipe
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.search.budget.allocation import BaselineMode, Schedule
from nnunet_meta.search.population.rounds import PopulationPlan
from nnunet_meta.search.trial_log import BASELINE
from nnunet_meta.utils.filesystem import JsonDict, check_format_version
from nnunet_meta.utils.validation import StrictModel

if TYPE_CHECKING:
    from nnunet_meta.search.budget.cost_model import RuntimeEstimator

SEARCH_FORMAT = 1
ARCHITECTURE_INDEPENDENT_KEYS = {*LENGTH_KEYS, "augmentation", "mirror_axes", "batch_size", "patch_size", "seed"}


class Stage(StrEnum):
    """The stages of a search, in order."""

    RUNGS = "rungs"
    CONFIRMATION = "confirmation"
    FOLDS = "folds"
    FINISHED = "finished"

    def is_after(self, other: Stage) -> bool:
        return list(Stage).index(self) > list(Stage).index(other)


class BaseRecipe(StrictModel):
    """The method and the user's overrides, which all candidates share."""

    method: str = DEFAULT_METHOD
    keys: Recipe = Recipe()
    """The keys of `--set`."""
    has_published_length: bool = False
    fidelity: Fidelity | None = None
    """That of the trials, if a budget limits a paper's search."""

    @property
    def recipe(self) -> Recipe:
        return self.keys.apply_defaults(load_method(self.method).recipe.get_settings())

    @property
    def baseline_overrides(self) -> Recipe:
        """A learning rate or width that was set for a paper's network would handicap the baseline."""
        return self.keys if self.method == DEFAULT_METHOD else select_architecture_independent_keys(self.keys)


def select_architecture_independent_keys(recipe: Recipe) -> Recipe:
    return Recipe(**recipe.model_dump(include=ARCHITECTURE_INDEPENDENT_KEYS))


class ModelLimits(StrictModel):
    """Upper bounds on a model's cost, checked before it trains."""

    parameters: float | None = None
    prediction_seconds: float | None = None

    def find_violation(self, configuration: JsonDict, estimator: RuntimeEstimator) -> str | None:
        """Return the option whose limit `configuration` exceeds."""
        base, max_seconds = estimator.cost_model.base, self.prediction_seconds
        if self.parameters and base.measure_network(configuration).parameter_count > self.parameters:
            return "--max-parameters"
        if max_seconds and estimator.estimate_prediction_seconds(configuration, 1) > max_seconds:
            return "--max-prediction-time"
        # Batch and patch shrink to fit, so this happens only if they are fixed or at their minimum.
        if base.memory_gb and base.compute_max_batch_size(configuration) < configuration["batch_size"]:
            return "--gpu-memory-target"
        return None


class FixedRecipe(StrictModel):
    """The only candidate of `run --no-search`."""

    name: str
    configuration: JsonDict
    """Its length is refitted to the remaining budget when the training starts."""

    @property
    def title(self) -> str:
        return "the fast recipe" if self.name == "fast" else "nnU-Net's recipe"


class SearchConfig(StrictModel):
    """Everything that is decided when a search is created. It is the same for every command and worker."""

    format: int = SEARCH_FORMAT
    request: JsonDict
    """The options that a command must repeat to resume or join the search."""
    identity: JsonDict = {}
    """Digests of the data and the base plans, which must match too."""
    storage: str | None = None
    """The database URL, without its password."""
    home: str | None = None
    """With a database, the ID of the primary `nnUNet_results` directory, which receives the models."""
    name: str
    configuration: str
    trainer: str
    sampler: str
    seed: int
    base_plans: JsonDict
    memory_gb: float | None
    start: BaseRecipe
    limits: ModelLimits
    space: SearchSpace
    portfolio: list[JsonDict]
    patients: dict[str, str] | None
    folds: list[Fold]
    inner: Fold
    """The split of fold 0's training cases: candidates train on `train` and are scored on `val`."""
    scoring_cases: list[int] = []
    """For each rung, the number of `inner.val` cases that are scored. Empty means all."""
    cost_weights: list[float]
    cpu_contention: float = 1
    schedule: Schedule
    true_negative_dice: float | None = 1.0
    """None excludes true negatives. A search stored without this key keeps 1, so that its trials stay comparable."""
    missing_labels: dict[str, list[str]] = {}
    """By a description of the split that lacks them."""
    population: PopulationPlan | None = None
    """If set, the rungs are its rounds, and fold 0 continues from the last one."""
    fixed_recipe: FixedRecipe | None = None
    """If set, there are no rungs."""
    baseline_mode: BaselineMode = "equal-time"
    """The default is the behavior of a search stored without this key."""

    @classmethod
    def from_stored(cls, content: JsonDict, source: object) -> SearchConfig:
        check_format_version(content.get("format"), SEARCH_FORMAT, source)
        return cls.parse(content, source)

    @property
    def knows_patients(self) -> bool:
        """Whether patients are named, as `patients` also groups copies of an image."""
        return has_named_patients(self.patients)

    @property
    def has_short_trials(self) -> bool:
        """If so, soft Dice is half of a trial's value, and the first candidate loses only to a lead beyond noise."""
        return bool(self.start.fidelity and self.start.fidelity.is_short)

    @property
    def trains_baseline(self) -> bool:
        return self.baseline_mode != "none"

    def list_identity_changes(self, identity: JsonDict) -> list[str]:
        """Compare only the keys that both sides have, as a machine may lack the raw dataset."""
        return [key for key, value in identity.items() if self.identity.get(key, value) != value]

    def describe_scoring(self) -> list[str]:
        """List the limitations of the scores that rank the candidates."""
        lines = [
            f"Labels absent from {split}: {format_truncated_list(labels, MAX_LISTED_LABELS)}"
            for split, labels in self.missing_labels.items()
        ]
        if self.true_negative_dice is not None:
            lines.append(
                "This search began in version 0.1.0, so its trials give true negatives a Dice of 1. The final scores "
                "leave them out. If some cases lack a label, start a new search with --overwrite."
            )
        return lines

    def get_scoring_cases(self, rung: int) -> list[str]:
        return self.inner.val[: self.scoring_cases[rung] if self.scoring_cases else None]

    def get_trainer_name(self, candidate: int) -> str:
        return load_method(DEFAULT_METHOD).trainer if candidate == BASELINE else self.trainer


class ExecutionConfig(StrictModel):
    """The settings that may differ between the commands that work on one search. They are not stored."""

    device: str
    worker_count: int
    """Summed over the command's SLURM jobs."""
    local_worker_count: int
    folds: list[int]
    seed_count: int = 1
    saves_probabilities: bool = False
    with_report: bool
    test_case_count: int
    baseline_fold_count: int
    user_baseline: JsonDict | None = None
    """The configuration of `--baseline`."""
    last_stage: Stage | None = None
    """If set, workers stop after this stage. They wait for other workers' trials only during the rungs."""
    heartbeat_timeout_seconds: float | None = None

    @property
    def training_count(self) -> int:
        """The number of final trainings of one recipe."""
        return len(self.folds) * self.seed_count
