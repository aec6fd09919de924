"""Validates `--pretrained`, checks it for data leakage, and writes its network into the base plans."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import FoldDirectory
from nnunet_meta.data.splits import collect_cases
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.holdout.checks import find_seen_cases, list_training_cases
from nnunet_meta.inference.loading import TrainedModel
from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.outputs.manifest import hash_file
from nnunet_meta.preprocessing.cohort import Cohort
from nnunet_meta.recipe.fine_tuning import NO_DROPOUT, SOURCE_KEY, PretrainedSource
from nnunet_meta.recipe.network import build_network
from nnunet_meta.recipe.resolver import NNUNET_ARCHITECTURES, BasePlans, apply_recipe, get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.topology import MIN_FEATURE_MAP_SIDES, compute_total_strides, pad_patch
from nnunet_meta.training.fine_tuning import load_source_weights
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.logging import logger

NNUNET_NETWORK_MODULE = "dynamic_network_architectures.architectures.unet"


@dataclass(frozen=True)
class PretrainedModel:
    source: PretrainedSource
    architecture: JsonDict
    """In the form of nnU-Net's own plans."""

    @classmethod
    def open(cls, path: Path, dataset: Dataset, cohort: Cohort) -> PretrainedModel:
        """`path` is a fold's directory, or a model's, which stands for its first finished fold."""
        fold_directory = FoldDirectory(path)
        if fold_directory.model.has_plans():
            model = TrainedModel(ModelFiles.open(path.parent, [fold_directory.fold]))
        else:
            model = TrainedModel(ModelFiles.open(path))
        architecture = _read_architecture(model)
        fold, checkpoint = next(iter(model.files.checkpoints.items()))
        seen_cases, cases = (
            _list_seen_cases(model, fold),
            [*cohort.all_test_cases, *sorted(collect_cases(cohort.folds))],
        )
        leaked = {
            case
            for name, seen in seen_cases.items()
            for case in find_seen_cases(Dataset(name), seen, dataset, cases, cohort.patients)
        }
        if leaked_test_cases := leaked.intersection(cohort.all_test_cases):
            raise UserError(
                f"--pretrained {path} has seen the patients of the test cases "
                f"{format_truncated_list(leaked_test_cases)}, which would bias the test. "
                "Use another model, or other test cases."
            )
        dataset_json = dataset.read_dataset_json()
        source = PretrainedSource(
            checkpoint=checkpoint,
            digest=hash_file(checkpoint),
            # The order of regions is that of the output channels.
            has_same_labels=list(model.dataset_json["labels"].items()) == list(dataset_json["labels"].items()),
            seen_cases=seen_cases,
            leaked_folds=[index for index, split in enumerate(cohort.folds) if leaked.intersection(split.val)],
        )
        return cls(source, architecture)

    def replace_network(self, base: BasePlans) -> BasePlans:
        """Return `base` with this network and a patch that fits its strides, and log which weights will load."""
        total_strides = compute_total_strides(self.architecture["arch_kwargs"]["strides"])
        patch = base.configuration["patch_size"]
        if len(patch) != len(total_strides):
            raise UserError(
                f"--pretrained is a {len(total_strides)}D model, and {base.configuration_name} is {len(patch)}D. "
                "Choose another -c, or another model."
            )
        patch = [
            max(size, MIN_FEATURE_MAP_SIDES[-1] * stride) for size, stride in zip(patch, total_strides, strict=True)
        ]
        fields = {"architecture": self.architecture, "patch_size": pad_patch(patch, total_strides)}
        configuration = base.configuration | fields | {SOURCE_KEY: self.source.model_dump(mode="json")}
        manager = PlansManager(base.plans)
        with torch.device("meta"):
            network = build_network(
                apply_recipe(configuration, Recipe()),
                determine_num_input_channels(manager, base.configuration_name, base.dataset_json),
                manager.get_label_manager(base.dataset_json).num_segmentation_heads,
                deep_supervision=True,
            )
        logger.info("%s", load_source_weights(network, self.source))
        return base.replace_configuration(configuration)


def _read_architecture(model: TrainedModel) -> JsonDict:
    configuration = model.configuration_manager.configuration
    architecture = configuration["architecture"]
    name = get_recipe(configuration).architecture or architecture["network_class_name"].rpartition(".")[2]
    for class_name, recipe_name in NNUNET_ARCHITECTURES.items():
        if name in (class_name, recipe_name):
            arguments = architecture["arch_kwargs"] | NO_DROPOUT
            return architecture | {
                "network_class_name": f"{NNUNET_NETWORK_MODULE}.{class_name}",
                "arch_kwargs": arguments,
            }
    raise UserError(f"--pretrained {model.files.path} has the network {name}. Use a plain or ResEnc model.")


def _list_seen_cases(model: TrainedModel, fold: str) -> dict[str, list[str]]:
    configuration, name = model.configuration_manager.configuration, model.files.plans["dataset_name"]
    ancestor, cases = PretrainedSource.from_configuration(configuration), set[str]()
    # A downloaded model's dataset may be absent.
    with suppress(UserError):
        cases = list_training_cases(Dataset(name), configuration, [fold])
    return (ancestor.seen_cases if ancestor else {}) | {name: sorted(cases)}
