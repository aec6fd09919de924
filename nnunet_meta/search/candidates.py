"""Resolves a point of the search space to an nnU-Net configuration."""

from collections.abc import Sequence
from dataclasses import replace

from nnunet_meta.recipe.fidelity import Fidelity
from nnunet_meta.recipe.method import DEFAULT_METHOD, load_method
from nnunet_meta.recipe.paper_recipe import apply_method
from nnunet_meta.recipe.paper_scaling import scale_recipe
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.stored import RecipeRequest, update_entry
from nnunet_meta.search.config import BaseRecipe
from nnunet_meta.utils.filesystem import JsonDict


def resolve_candidate(
    base: BasePlans, base_recipe: BaseRecipe, values: JsonDict, fidelity: Fidelity | None = None
) -> JsonDict:
    """A sampled batch size may shrink to fit the memory target, unlike one that the user set.

    `fidelity` defaults to that of `base_recipe`. It scales `values` and the paper's recipe, but no key of the user's.
    """
    keys = base_recipe.keys.apply_changes({key: value for key, value in values.items() if key != "batch_size"})
    method, batch = base_recipe.method, values.get("batch_size")
    if method == DEFAULT_METHOD:
        return base.resolve_recipe(keys, suggested_batch=batch)
    if fidelity := fidelity or base_recipe.fidelity:
        full = apply_method(replace(base, fits_to_memory=False), method, keys, batch_size=batch, with_length=False)
        keys = base_recipe.keys.apply_defaults(keys.get_settings() | scale_recipe(full, load_method(method), fidelity))
        batch = min(full["batch_size"], fidelity.max_batch_size or full["batch_size"])
    configuration = apply_method(base, method, keys, batch_size=batch, with_length=base_recipe.has_published_length)
    return update_entry(configuration, request=RecipeRequest(method=method, set=keys, memory_gb=base.memory_gb))


def list_grid_configurations(base: BasePlans, base_recipe: BaseRecipe, final: Sequence[Fidelity]) -> list[JsonDict]:
    """Return one configuration on the trials' preprocessed data, and one on that of the `final` fidelities."""
    return [resolve_candidate(base, base_recipe, {}, fidelity) for fidelity in (None, *final[:1])]
