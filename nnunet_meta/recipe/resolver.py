"""Resolves base plans and a recipe into the plans that train it."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.exceptions import UserError, build_unknown_name_error, format_truncated_list
from nnunet_meta.recipe.fine_tuning import SOURCE_KEY, check_network_is_unchanged
from nnunet_meta.recipe.network_size import NetworkSize, measure_network
from nnunet_meta.recipe.preprocessing import build_preprocessing_fields
from nnunet_meta.recipe.schema import NETWORK_KEYS, Recipe
from nnunet_meta.recipe.stored import PLACEHOLDER_NETWORK, PlansEntry, restore_planned_fields, update_entry
from nnunet_meta.recipe.topology import fit_topology, get_patch_size, shrink_patch
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.plugins import load_plugin

NNUNET_ARCHITECTURES = {"PlainConvUNet": "unet", "ResidualEncoderUNet": "resenc"}
# The rest of a memory target goes to the driver, workspaces and fragmentation.
TENSOR_MEMORY_FRACTION = 0.85
DEFAULT_MEMORY_GB = 8
MIN_BATCH_SIZE = 2


@dataclass(frozen=True)
class BasePlans:
    """One configuration of nnU-Net plans, to which recipes are applied."""

    plans: JsonDict
    configuration_name: str
    dataset_json: JsonDict
    memory_gb: float | None = None
    fits_to_memory: bool = True
    """If False, a recipe is only validated. That saves about a second of measuring for a large network."""

    def __post_init__(self) -> None:
        if self.configuration_name not in self.plans["configurations"]:
            raise build_unknown_name_error("configuration", self.configuration_name, self.plans["configurations"])

    @cached_property
    def configurations(self) -> dict[str, JsonDict]:
        """With `inherits_from` expanded, so that no configuration inherits another's recipe."""
        manager = PlansManager(self.plans)
        return {
            name: {k: v for k, v in manager.get_configuration(name).configuration.items() if k != "inherits_from"}
            for name in manager.available_configurations
        }

    @property
    def configuration(self) -> JsonDict:
        return self.configurations[self.configuration_name]

    def build_plans(self, configuration: JsonDict, name: str) -> JsonDict:
        """Complete plans named `name`, with `configuration` in place of the base one."""
        configurations = {**self.configurations, self.configuration_name: configuration}
        return deepcopy({**self.plans, "plans_name": name, "configurations": configurations})

    def replace_configuration(self, configuration: JsonDict) -> BasePlans:
        return replace(self, plans=self.build_plans(configuration, self.plans["plans_name"]))

    def measure_network(self, configuration: JsonDict) -> NetworkSize:
        manager = PlansManager(self.plans)
        input_channels = determine_num_input_channels(manager, self.configuration_name, self.dataset_json)
        output_channels = manager.get_label_manager(self.dataset_json).num_segmentation_heads
        return measure_network(configuration, input_channels, output_channels)

    def resolve_recipe(
        self, recipe: Recipe, *, suggested_batch: int | None = None, suggested_patch: list[int] | None = None
    ) -> JsonDict:
        """The configuration that trains `recipe`, with nnU-Net's fields updated to match.

        If the network exceeds the memory target, the batch and then the patch shrink, unless the
        recipe sets them. A suggested batch or patch replaces the planned one, and may shrink too.
        """
        batch = recipe.batch_size or suggested_batch or restore_planned_fields(self.configuration)["batch_size"]
        suggested = {"batch_size": batch, "patch_size": recipe.patch_size or suggested_patch}
        configuration = apply_recipe(self.configuration, recipe.apply_changes(suggested))
        if not self.fits_to_memory:
            return configuration
        min_batch = recipe.batch_size or min(MIN_BATCH_SIZE, batch)
        if recipe.patch_size is None:
            while self.compute_max_batch_size(configuration) < min_batch and (patch := shrink_patch(configuration)):
                depth = count_stages(configuration)
                changes = {"batch_size": batch, "patch_size": patch, "depth": depth}
                configuration = apply_recipe(self.configuration, recipe.apply_changes(changes))
        fitted_batch = max(min_batch, min(batch, self.compute_max_batch_size(configuration)))
        return apply_recipe(configuration, get_recipe(configuration).apply_changes({"batch_size": fitted_batch}))

    def compute_max_batch_size(self, configuration: JsonDict) -> int:
        return self.measure_network(configuration).compute_max_batch_size(self._memory_limit)

    @cached_property
    def _memory_limit(self) -> float:
        limit = (self.memory_gb or DEFAULT_MEMORY_GB) * TENSOR_MEMORY_FRACTION * 2**30
        network_name = _get_network_name(restore_planned_fields(self.configuration))
        if self.memory_gb is not None or SOURCE_KEY in self.configuration or network_name not in NNUNET_ARCHITECTURES:
            return limit
        # Plans do not record their memory target, but their own network fills it unless the dataset is small.
        default = apply_recipe(self.configuration, Recipe())
        return max(limit, self.measure_network(default).estimate_bytes(default["batch_size"]))


def count_stages(configuration: JsonDict) -> int:
    return len(configuration["architecture"]["arch_kwargs"]["strides"])


def get_recipe(configuration: JsonDict) -> Recipe:
    entry = PlansEntry.from_configuration(configuration)
    return entry.recipe if entry else Recipe()


def apply_recipe(base: JsonDict, recipe: Recipe) -> JsonDict:
    """Write a recipe into a configuration. Applying the stored recipe again changes nothing."""
    base = restore_planned_fields(base)
    architecture = recipe.architecture or _get_default_architecture(base)
    network_class = load_plugin("architecture", architecture)
    # Every network has a depth, as it takes its strides from the plans.
    if unsupported := set(filter(recipe.list_values, NETWORK_KEYS)) - network_class.recipe_keys - {"depth"}:
        raise UserError(
            f"The architecture '{architecture}' has no {format_truncated_list(unsupported)}. "
            "Remove that from the recipe, or choose a --method or architecture that has it."
        )
    recipe = recipe.apply_defaults(network_class.defaults)
    preprocessing, patch = build_preprocessing_fields(base, recipe), get_patch_size(base, recipe)
    mirror_axes = recipe.mirror_axes
    if mirror_axes is None:
        mirror_axes = () if recipe.augmentation == "none" else tuple(range(len(patch)))
    if any(axis >= len(base["patch_size"]) for axis in mirror_axes):
        raise UserError(f"mirror_axes={list(mirror_axes)}: a 2D configuration has only the axes 0 and 1.")
    _check_loader_keys(base, recipe)

    planned = {
        **base["architecture"]["arch_kwargs"],
        **fit_topology(base, patch, recipe.stage_count, network_class.usual_stages, recipe.spacing),
    }
    levels = planned["n_stages"] - 1
    if isinstance(recipe.upsampling, tuple) and len(recipe.upsampling) != levels:
        raise UserError(
            f"upsampling={list(recipe.upsampling)}: needs one kind for each of the {levels} decoder levels."
        )
    arguments = network_class.plan(planned, recipe)
    if SOURCE_KEY in base:
        check_network_is_unchanged(base, recipe, arguments)
    fields = {"batch_size": recipe.batch_size or base["batch_size"], "patch_size": patch}
    network = {
        "network_class_name": PLACEHOLDER_NETWORK,
        "arch_kwargs": arguments,
        "_kw_requires_import": [key for key in base["architecture"]["_kw_requires_import"] if key in arguments],
    }
    resolved = {**recipe.get_complete_settings(), **fields, "architecture": architecture, "mirror_axes": mirror_axes}
    replaced = {key: base[key] for key in (*fields, *preprocessing, "architecture")}
    return update_entry({**base, **fields, **preprocessing, "architecture": network}, recipe=resolved, planned=replaced)


def _check_loader_keys(base: JsonDict, recipe: Recipe) -> None:
    augmentation = recipe.get_complete_settings()["augmentation"]
    sets_strength = bool(recipe.list_values("augmentation_strength"))
    if sets_strength and augmentation != "standard":
        raise UserError(f"augmentation_strength requires augmentation=standard; got augmentation={augmentation}.")
    requires_own_loader = sets_strength or recipe.patch_growth not in (None, "none")
    requires_own_loader |= any(phase.oversampling is not None for phase in recipe.phases or ())
    if requires_own_loader and uses_nnunet_loader(base, augmentation):
        raise UserError(
            "patch_growth, augmentation_strength and a phase's oversampling are not supported by nnU-Net's "
            "data loader, which augmentation=stock and the second stage of a cascade use. Remove those keys."
        )


def uses_nnunet_loader(configuration: JsonDict, augmentation: str) -> bool:
    # Only nnU-Net's loader augments the segmentation of a cascade's previous stage.
    return augmentation == "stock" or (augmentation == "standard" and bool(configuration.get("previous_stage")))


def _get_network_name(base: JsonDict) -> str:
    return base["architecture"]["network_class_name"].rpartition(".")[2]


def _get_default_architecture(base: JsonDict) -> str:
    try:
        return NNUNET_ARCHITECTURES[_get_network_name(base)]
    except KeyError:
        raise UserError(
            f"The base plans use the network {_get_network_name(base)}, which does not support recipes. "
            "Use nnU-Net's plain or ResEnc plans, or choose one with --set architecture=unet."
        ) from None
