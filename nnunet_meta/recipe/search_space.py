"""A search space: ranges and choices over recipe keys."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from optuna import Trial
from pydantic import field_validator, model_validator

from nnunet_meta.exceptions import UserError, build_unknown_name_error
from nnunet_meta.recipe.preprocessing import PreprocessingSteps
from nnunet_meta.recipe.schema import LENGTH_KEYS, Recipe, format_value, parse_value
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.validation import StrictModel

# Mirroring depends on the anatomy, the budget decides the length, and all candidates share the preprocessed data.
NEVER_SEARCHED = LENGTH_KEYS | {"mirror_axes", "seed", "tuning", "phases", *PreprocessingSteps.model_fields}
MAX_CHOICES = 100
# The keys that take a list, and how many fewer values than stages it has.
PER_LEVEL_KEYS = {"filters": 0, "upsampling": 1}


class Dimension(StrictModel):
    choices: list[Any] | None = None
    low: int | float | None = None
    high: int | float | None = None
    log: bool = False
    per_level: bool = False
    """Whether each level of the network is sampled separately."""
    when: dict[str, list[Any]] = {}
    """The key is only searched when each of these other keys has one of the listed values."""

    @field_validator("when", mode="before")
    @classmethod
    def _wrap_scalars(cls, when: Any) -> Any:
        if not isinstance(when, dict):
            return when
        return {key: values if isinstance(values, list) else [values] for key, values in when.items()}

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if self.choices is not None:
            if self.low is not None or self.high is not None or self.log:
                raise ValueError("give either choices, or low and high")
            if not 1 <= len(self.choices) <= MAX_CHOICES:
                raise ValueError(f"give 1 to {MAX_CHOICES} choices")
        elif self.low is None or self.high is None:
            raise ValueError("give either choices, or low and high")
        elif self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high})")
        elif self.log and self.low <= 0:
            raise ValueError("a log range needs a low above 0")
        return self

    @property
    def probe_values(self) -> list[Any]:
        """Every choice, or both ends of the range."""
        return self.choices or [self.low, self.high]

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, list) and not self.choices:
            return False
        return value in self.choices if self.choices else self.low <= value <= self.high

    def suggest(self, trial: Trial, key: str) -> Any:
        if self.choices:
            suggested = trial.suggest_categorical(key, [_to_optuna_value(choice) for choice in self.choices])
            return parse_value(suggested) if isinstance(suggested, str) and "," in suggested else suggested
        low, high = self.probe_values
        if isinstance(Recipe.model_validate({key: low}).get_settings()[key], int):
            return trial.suggest_int(key, int(low), int(high), log=self.log)
        # A round trip through the logarithm would turn 0.01 into 0.010000000000000004.
        return float(f"{trial.suggest_float(key, low, high, log=self.log):.12g}")


def _to_optuna_value(value: Any) -> Any:
    """Optuna stores only scalars, so a list is encoded as a string."""
    return format_value(value) if isinstance(value, list) else value


class SearchSpace(StrictModel):
    dimensions: dict[str, Dimension]
    stages: int = 0
    """The network's stage count, for `per_level` dimensions."""

    @classmethod
    def from_table(cls, table: Mapping[str, Any], source: object) -> SearchSpace:
        dimensions = {}
        for key, entry in table.items():
            if key not in Recipe.model_fields:
                raise UserError(
                    f"{source}: {build_unknown_name_error('key', key, Recipe.model_fields.keys() - NEVER_SEARCHED)}"
                )
            if key in NEVER_SEARCHED:
                raise UserError(f"{source}: {key} is never searched. Fix it with --set {key}=VALUE.")
            if not isinstance(entry, dict | list):
                raise UserError(f"{source}: {key} needs choices, or low and high. To fix it, use --set.")
            dimension = Dimension.parse({"choices": entry} if isinstance(entry, list) else entry, f"{source}, {key}")
            for value in dimension.probe_values:
                Recipe.parse({key: value}, source)
            dimensions[key] = dimension
        for key, dimension in dimensions.items():
            _check_conditions(key, dimension, dimensions, source)
            if dimension.per_level:
                _check_levels(key, dimension, dimensions, source)
        return cls(dimensions=dict(sorted(dimensions.items(), key=lambda item: bool(item[1].when))))

    def restrict_dimensions(
        self, fixed: Recipe, stages: int, build: Callable[[JsonDict], object], *, strict_source: str | None
    ) -> SearchSpace:
        """Remove the keys that `fixed` sets, and the values for which `build` raises.

        With `strict_source`, the name of a user's file, such a value raises `UserError` instead.
        """

        def can_build(key: str, value: Any) -> bool:
            try:
                build({key: [value] * (stages - PER_LEVEL_KEYS[key]) if self.dimensions[key].per_level else value})
            except UserError as error:
                if strict_source:
                    raise UserError(f"{strict_source}: {key}={format_value(value)} cannot be built. {error}") from None
                return False
            return True

        dimensions = {}
        for key, dimension in self.dimensions.items():
            if key not in fixed.get_settings():
                buildable = [value for value in dimension.probe_values if can_build(key, value)]
                if dimension.choices and buildable:
                    dimensions[key] = dimension.model_copy(update={"choices": buildable})
                elif buildable == dimension.probe_values:
                    dimensions[key] = dimension
        if not dimensions:
            raise UserError("There is nothing to search: the space has no key that --set leaves open. Use 'plan'.")
        return SearchSpace(dimensions=dimensions, stages=stages)

    def suggest(self, trial: Trial, fixed: Recipe) -> JsonDict:
        values: JsonDict = {}
        for key, dimension in self.dimensions.items():
            current = {**fixed.get_complete_settings(), **values}
            if all(current.get(parent) in allowed for parent, allowed in dimension.when.items()):
                suggested = [dimension.suggest(trial, name) for name in self._list_parameter_names(key)]
                values[key] = suggested if dimension.per_level else suggested[0]
        return values

    def filter_values(self, values: JsonDict) -> JsonDict:
        """The items of `values` that lie in the space."""
        return {
            key: value for key, value in values.items() if key in self.dimensions and self._contains_value(key, value)
        }

    def to_trial_params(self, values: JsonDict) -> JsonDict:
        """The parameters of the Optuna trial for which `suggest` gives these values."""
        return {
            name: _to_optuna_value(part)
            for key, value in values.items()
            for name, part in zip(self._list_parameter_names(key), self._split_by_level(key, value), strict=True)
        }

    def _contains_value(self, key: str, value: Any) -> bool:
        parts = self._split_by_level(key, value)
        return len(parts) == len(self._list_parameter_names(key)) and all(
            part in self.dimensions[key] for part in parts
        )

    def _split_by_level(self, key: str, value: Any) -> list[Any]:
        return value if self.dimensions[key].per_level and isinstance(value, list) else [value]

    def _list_parameter_names(self, key: str) -> list[str]:
        if not self.dimensions[key].per_level:
            return [key]
        return [f"{key}_{level}" for level in range(self.stages - PER_LEVEL_KEYS[key])]


def _check_levels(key: str, dimension: Dimension, dimensions: Mapping[str, Dimension], source: object) -> None:
    if key not in PER_LEVEL_KEYS:
        raise UserError(f"{source}: {key} is one value for the network. per_level is for filters and upsampling.")
    if not dimension.choices or any(isinstance(choice, list) for choice in dimension.choices):
        raise UserError(f"{source}: with per_level, {key} needs choices that are single values.")
    if "depth" in dimensions:
        raise UserError(f"{source}: {key} chooses for each level, so depth cannot vary. Fix it with --set depth=N.")


def _check_conditions(key: str, dimension: Dimension, dimensions: Mapping[str, Dimension], source: object) -> None:
    for parent, allowed in dimension.when.items():
        for value in allowed:
            Recipe.parse({parent: value}, f"{source}, the condition of {key}")
        if parent in dimensions and (dimensions[parent].when or not dimensions[parent].choices):
            raise UserError(f"{source}: {key} depends on {parent}, so that needs choices and no condition itself.")
