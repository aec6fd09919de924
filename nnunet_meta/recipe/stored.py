"""The `nnunet_meta` entry in one configuration of a plans file."""

from typing import Any

from nnunet_meta.data.splits import Fold
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.filesystem import JsonDict, check_format_version
from nnunet_meta.utils.validation import StrictModel

ENTRY_KEY = "nnunet_meta"
RECIPE_FORMAT = 1
# The `network_class_name` of plans with a recipe. Stored plans hold this path.
PLACEHOLDER_NETWORK = "nnunet_meta.recipe.stored.needs_recipe_trainer"


class RecipeRequest(StrictModel):
    """The inputs of a recipe that no search selected."""

    method: str
    set: Recipe
    memory_gb: float | None = None


class PlansEntry(StrictModel):
    format: int = RECIPE_FORMAT
    recipe: Recipe
    planned: JsonDict = {}
    """The base plans' own values of the fields that the recipe changed."""
    request: RecipeRequest | None = None
    departures: list[str] | None = None
    """The recipe's departures from its method's paper."""
    splits: list[Fold] | None = None
    """Folds that override `splits_final.json`."""
    search: JsonDict | None = None
    """The provenance of a recipe that a search selected."""

    @classmethod
    def from_configuration(cls, configuration: JsonDict) -> PlansEntry | None:
        if ENTRY_KEY not in configuration:
            return None
        source = f"The '{ENTRY_KEY}' entry of these plans"
        check_format_version(configuration[ENTRY_KEY].get("format"), RECIPE_FORMAT, source)
        recipe = Recipe.parse(configuration[ENTRY_KEY].get("recipe", {}), source)
        return cls.parse({**configuration[ENTRY_KEY], "recipe": recipe}, source)


def update_entry(configuration: JsonDict, **fields: Any) -> JsonDict:
    entry = PlansEntry.model_validate({**configuration.get(ENTRY_KEY, {}), **fields})
    return {**configuration, ENTRY_KEY: entry.model_dump(mode="json", exclude_none=True)}


def restore_planned_fields(configuration: JsonDict) -> JsonDict:
    """The configuration with nnU-Net's fields as they were before a recipe changed them."""
    return {**configuration, **configuration.get(ENTRY_KEY, {}).get("planned", {})}


def __getattr__(name: str) -> Any:
    """Resolves `PLACEHOLDER_NETWORK` on demand, as nnU-Net accepts only an `nn.Module` and torch is slow to import."""
    if f"{__name__}.{name}" != PLACEHOLDER_NETWORK:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nnunet_meta.recipe.network import PlaceholderNetwork

    return PlaceholderNetwork
