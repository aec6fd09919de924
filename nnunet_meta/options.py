"""The option models of `plan`, `search`, `run` and `contest`. They validate arguments and `nnunet_meta.toml`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from nnunet_meta.data.dataset import DEFAULT_PLANS, check_name
from nnunet_meta.exceptions import UserError
from nnunet_meta.recipe.method import DEFAULT_METHOD
from nnunet_meta.recipe.schema import Recipe, is_hub_name, parse_assignments
from nnunet_meta.utils.database_url import strip_password
from nnunet_meta.utils.duration import parse_duration
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.validation import Seed, StrictModel

DEFAULT_PLANS_NAME = "MetaPlans"
DEFAULT_SEED = 0
EQUAL_TIME = "equal-time"
DEFAULT_CORES_PER_GPU = 4
# A job is signaled up to 150 seconds before its limit, and needs time to start.
MIN_TIME_LIMIT_SECONDS = 300

Duration = Annotated[float | None, BeforeValidator(lambda text: None if text is None else parse_duration(str(text)))]
"""Seconds, parsed from a text such as `8h`."""
_SEARCH_ONLY_OPTIONS = (
    *("method", "start_from", "trials", "sampler", "space", "paper_protocol"),
    *("max_parameters", "max_prediction_time", "nested"),
)
_SCHEDULE_KEYS = {"epochs", "iterations_per_epoch", "early_stopping", "phases"}
_IDENTITY = object()
"""Marks an option that must have the same value to resume or join a search."""


class PlanOptions(StrictModel):
    name: str = DEFAULT_PLANS_NAME
    method: Annotated[str, _IDENTITY] = DEFAULT_METHOD
    set: JsonDict = {}
    base_plans: Annotated[str, _IDENTITY] = DEFAULT_PLANS
    gpu_memory_target: Annotated[float | None, Field(gt=0), _IDENTITY] = None
    groups: str | None = None
    start_from: Annotated[str | None, _IDENTITY] = None
    pretrained: Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())] | None = None
    new_splits: bool = False
    overwrite: bool = False

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        return check_name(name)

    @field_validator("set", mode="before")
    @classmethod
    def _parse_assignments(cls, value: Any) -> Any:
        return parse_assignments(map(str, value)) if isinstance(value, list | tuple) else value

    @field_validator("groups", "start_from", mode="before")
    @classmethod
    def _convert_path_or_id(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path | int) else value

    @model_validator(mode="after")
    def _check_pretrained(self) -> Self:
        if self.pretrained and self.method != DEFAULT_METHOD:
            raise UserError(f"The method '{self.method}' has its own network. Drop --pretrained or --method.")
        return self

    def parse_start_from(self) -> tuple[str, str, str | None]:
        """Return the dataset, name and configuration in `DATASET[/NAME[/CONFIG]]`."""
        dataset, _, rest = str(self.start_from).partition("/")
        name, _, configuration = rest.partition("/")
        return dataset, name or DEFAULT_PLANS_NAME, configuration or None

    @property
    def user_recipe(self) -> Recipe:
        recipe = Recipe.parse(self.set, "--set")
        if not recipe.pretrained:
            return recipe
        return recipe.apply_changes({"pretrained": list(map(_resolve_pretrained_source, recipe.pretrained))})


class SearchOptions(PlanOptions):
    configuration: str | None = None
    sampler: str | None = None
    space: Path | None = None
    budget: Annotated[Duration, _IDENTITY] = None
    trials: Annotated[int | None, Field(ge=2, le=100_000), _IDENTITY] = None
    paper_protocol: Annotated[bool, _IDENTITY] = False
    max_parameters: Annotated[float | None, Field(ge=1), _IDENTITY] = None
    max_prediction_time: Annotated[Duration, _IDENTITY] = None
    workers: Annotated[int | None, Field(ge=1, le=256)] = None
    seed: Annotated[Seed, _IDENTITY] = DEFAULT_SEED
    device: Literal["cpu", "cuda", "mps"] | None = None
    storage: Annotated[str | None, BeforeValidator(lambda url: url and strip_password(str(url)))] = None
    hang_after: Duration = None
    tensorboard: bool = False

    @property
    def uses_population(self) -> bool:
        """Whether a new search continues one training. The others compare separate trainings by successive halving."""
        fixes_schedule = self.user_recipe.get_settings().keys() & _SCHEDULE_KEYS
        has_limit = self.trials or self.max_parameters or self.max_prediction_time
        return self.method == DEFAULT_METHOD and not fixes_schedule and not has_limit

    def dump_search_identity(self) -> JsonDict:
        """`sampler`, `set` and `space` identify a search too, but only once they are resolved."""
        fields = type(self).model_fields
        return self.model_dump(include={name for name, field in fields.items() if _IDENTITY in field.metadata})


class RunOptions(SearchOptions):
    folds: list[Annotated[int, Field(ge=0)]] = [0]
    seeds: Annotated[int, Field(ge=1, le=100)] = 1
    npz: bool = False
    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    baseline: Literal["equal-time"] | Path | None = None
    nested: bool = False
    dry_run: bool = False
    no_search: bool = False
    recipe: Literal["fast", "stock"] | None = None

    @field_validator("folds")
    @classmethod
    def _include_fold_0(cls, folds: list[int]) -> list[int]:
        return sorted({0, *folds})

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.nested and self.seeds > 1:
            raise UserError("--nested trains one seed per outer fold. Drop --seeds or --nested.")
        if self.recipe and not self.no_search:
            raise UserError(f"--recipe {self.recipe} requires --no-search. Add that, or drop --recipe.")
        if self.recipe == "stock" and self.baseline == EQUAL_TIME:
            raise UserError(f"--baseline {EQUAL_TIME} would repeat the training of --recipe stock. Drop one of them.")
        for name in _SEARCH_ONLY_OPTIONS if self.no_search else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise UserError(f"--{name.replace('_', '-')} requires a search. Drop it, or drop --no-search.")
        return self

    @property
    def training_count(self) -> int:
        """The number of final trainings of one recipe."""
        return len(self.folds) * self.seeds

    @property
    def baseline_directory(self) -> Path | None:
        return self.baseline if isinstance(self.baseline, Path) else None

    @property
    def recipe_name(self) -> str | None:
        """The recipe to train without a search. None for a search."""
        return (self.recipe or "fast") if self.no_search else None


class SlurmOptions(StrictModel):
    partition: Annotated[str, Field(pattern=r"^[\w.,-]+$")]
    time_limit: Duration
    gpus: Annotated[int | None, Field(ge=0, le=256)] = None
    cores: Annotated[int | None, Field(ge=1)] = None
    sbatch: dict[str, str | bool] = {}

    @field_validator("sbatch", mode="before")
    @classmethod
    def _parse_flags(cls, value: Any) -> Any:
        flags = {}
        for flag in [value] if isinstance(value, str) else value:
            # Each flag becomes one line of the job script.
            if not (match := re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=([^\r\n]+))?", str(flag))):
                raise UserError(f"--sbatch takes sbatch's long options, e.g. mem=64G exclusive; got {flag!r}.")
            flags[match[1].replace("-", "_")] = match[2] or True
        return flags


def parse_slurm_options(arguments: Mapping[str, Any]) -> SlurmOptions | None:
    """Return None if `arguments` set no SLURM option, so that the command runs locally."""
    names = {name for name in SlurmOptions.model_fields if arguments.get(name) is not None}
    if not names:
        return None
    if not {"partition", "time_limit"} <= names:
        raise UserError("SLURM jobs require both --partition and --time-limit. To run locally, use --workers.")
    options = SlurmOptions.from_arguments(arguments, "SLURM")
    if (options.time_limit or 0) < MIN_TIME_LIMIT_SECONDS:
        raise UserError(f"--time-limit must be {MIN_TIME_LIMIT_SECONDS // 60}m or more; got {arguments['time_limit']}.")
    return options


def _resolve_pretrained_source(source: str) -> str:
    """Make a file's path absolute, since training may start in another working directory."""
    path = Path(source).expanduser()
    if path.is_file():
        return str(path.absolute())
    if source != "imagenet" and not is_hub_name(source):
        raise UserError(f"--set: pretrained={source} is not a file, a model hub's OWNER/MODEL or 'imagenet'.")
    return source
