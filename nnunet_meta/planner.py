"""An nnU-Net experiment planner that runs a search."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.utilities.json_export import recursive_fix_for_json_export

from nnunet_meta.commands.search import search
from nnunet_meta.data.dataset import DEFAULT_PLANS, Dataset
from nnunet_meta.exceptions import UserError
from nnunet_meta.options import DEFAULT_PLANS_NAME, SearchOptions
from nnunet_meta.preprocessing.planning import ensure_preprocessed, load_base_plans
from nnunet_meta.recipe.resolver import DEFAULT_MEMORY_GB
from nnunet_meta.utils.filesystem import JsonDict, read_json, read_toml, write_json

__all__ = ["SearchPlanner"]

SETTINGS_FILE = "nnunet_meta.toml"


def _read_settings(path: Path) -> JsonDict:
    table = read_toml(path) if path.is_file() else {}
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    for key in settings.keys() & {"space", "groups", "pretrained"}:
        # Paths are relative to the settings file. A `groups` that names no file is a regular expression.
        resolved = path.parent / str(settings[key])
        if key != "groups" or resolved.is_file():
            settings[key] = str(resolved)
    return settings


class SearchPlanner(ExperimentPlanner):
    """Plans as nnU-Net does, then searches a recipe with the class's `method`.

    nnU-Net passes a planner no further options, so those of `search` come from the raw dataset's `nnunet_meta.toml`.

    Args:
        dataset_name_or_id: Dataset name or ID.
        gpu_memory_target_in_gb: Overrides `gpu_memory_target` of the settings file.
        preprocessor_name: Preprocessor of the base plans.
        plans_name: Overrides `name` of the settings file, and `default_plans_name`.
        overwrite_target_spacing: Target spacing of the base plans.
        suppress_transpose: Keep the images' axis order.

    Raises:
        UserError: If the settings file is invalid, or conflicts with an argument.
    """

    method: ClassVar[str]
    default_plans_name: ClassVar[str] = DEFAULT_PLANS_NAME

    def __init__(
        self,
        dataset_name_or_id: str | int,
        gpu_memory_target_in_gb: float | None = None,
        preprocessor_name: str = "DefaultPreprocessor",
        plans_name: str | None = None,
        overwrite_target_spacing: Sequence[float] | None = None,
        suppress_transpose: bool = False,
    ) -> None:
        self._dataset = Dataset.find(dataset_name_or_id)
        path = self._dataset.raw / SETTINGS_FILE
        settings = _read_settings(path)
        if settings.setdefault("method", self.method) != self.method:
            raise UserError(f"{path} sets method, but {type(self).__name__} uses '{self.method}'. Remove that line.")
        flags = {"name": plans_name, "gpu_memory_target": gpu_memory_target_in_gb}
        settings |= {key: value for key, value in flags.items() if value}
        self.settings = {"name": self.default_plans_name} | settings
        self.options = SearchOptions.parse(self.settings, path)
        changes_preprocessing = overwrite_target_spacing or preprocessor_name != "DefaultPreprocessor"
        if self.options.base_plans != DEFAULT_PLANS and changes_preprocessing:
            raise UserError(
                f"{path} sets base_plans, which excludes -overwrite_target_spacing and -preprocessor_name. Remove one."
            )
        super().__init__(
            self._dataset.name,
            self.options.gpu_memory_target or DEFAULT_MEMORY_GB,
            preprocessor_name,
            self.options.name,
            overwrite_target_spacing,
            suppress_transpose,
        )

    def plan_experiment(self) -> JsonDict:
        has_base_plans = self._dataset.get_plans_path(self.options.base_plans).is_file()
        if self.options.base_plans == DEFAULT_PLANS:
            super().plan_experiment()
        else:
            self.save_plans(self._copy_base_plans())
        if not has_base_plans:
            self._write_base_plans()
        arguments: JsonDict = {**self.settings, "base_plans": self._base_name}
        try:
            plans_path = search(self._dataset.name, **arguments)
        except UserError as error:
            if " --" not in str(error):
                raise
            path = self._dataset.raw / SETTINGS_FILE
            raise UserError(f'{error} For a planner, such options go into {path}, e.g. budget = "8h".') from None
        if plans_path is None:
            raise UserError(
                "This search belongs to another nnUNet_results, which receives its plans. Run the planner there."
            )
        # nnU-Net goes on to preprocess for the returned plans, whose searched configuration may have its own data.
        base_options = self.options.model_copy(update={"base_plans": self._base_name})
        ensure_preprocessed(self._dataset, load_base_plans(self._dataset, base_options, self.options.configuration)[0])
        self.plans = read_json(plans_path)
        return self.plans

    @property
    def _base_name(self) -> str:
        return f"{self.plans_identifier}Base"

    def _write_base_plans(self) -> None:
        """For trainers that run on the base plans. They share the data that nnU-Net preprocesses for ours."""
        name = self.options.base_plans
        write_json(
            self._dataset.get_plans_path(name),
            read_json(self._dataset.get_plans_path(self._base_name)) | {"plans_name": name},
        )

    def _copy_base_plans(self) -> JsonDict:
        """nnU-Net recreates the data directories that the plans name, so the copy gets its own."""
        plans = load_base_plans(self._dataset, self.options, self.options.configuration)[0].plans
        for name, configuration in plans["configurations"].items():
            if "data_identifier" in configuration:
                configuration["data_identifier"] = self.generate_data_identifier(name)
        return plans

    def save_plans(self, plans: JsonDict) -> None:
        """Write the base plans of the search, which then writes the final plans."""
        recursive_fix_for_json_export(plans)
        plans = json.loads(json.dumps({**plans, "plans_name": self._base_name}))
        path = self._dataset.get_plans_path(self._base_name)
        if path.is_file() and read_json(path) != plans:
            raise UserError(
                f"The name '{self.plans_identifier}' is taken by plans with other settings ({path}). "
                "Choose another with -overwrite_plans_name."
            )
        write_json(path, plans)
