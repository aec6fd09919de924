"""The trainer's case cache and data loaders."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_meta.recipe.patch_growth import PatchStage, list_patch_stages
from nnunet_meta.recipe.resolver import uses_nnunet_loader
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.training.augmentation.pipeline import AugmentationPipeline, build_pipeline
from nnunet_meta.training.data.batch_generator import BatchGenerator, TargetEncoder, derive_seed
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.data.prefetch import iterate_batches
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import count_loader_threads


class DataLoadingMixin(nnUNetTrainer):
    recipe: Recipe
    settings: JsonDict
    _case_cache: CaseCache | None = None
    dataloader_train: Any
    dataloader_val: Any

    @property
    def case_cache(self) -> CaseCache:
        if self._case_cache is None:
            self._case_cache = CaseCache(self.preprocessed_dataset_folder, self.folder_with_segs_from_previous_stage)
        return self._case_cache

    @case_cache.setter
    def case_cache(self, cache: CaseCache) -> None:
        self._case_cache = cache.get_cache_for_identifier(self.configuration_manager.data_identifier)

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple[Any, bool, Any, Any]:
        rotation, is_dummy_2d, patch_size, _ = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        self.inference_allowed_mirroring_axes = self.recipe.mirror_axes or None
        return rotation, is_dummy_2d, patch_size, self.inference_allowed_mirroring_axes

    def get_training_transforms(self, *arguments: Any, **options: Any) -> Any:
        pipeline = super().get_training_transforms(*arguments, **options)
        if self.recipe.seed is not None:
            for transform in pipeline.transforms:
                # With `benchmark`, the blur selects the faster of two convolutions, which round differently.
                if isinstance(blur := getattr(transform, "transform", None), GaussianBlurTransform):
                    blur.benchmark = False
        return pipeline

    def get_dataloaders(self) -> tuple[Iterator[JsonDict], Iterator[JsonDict]]:
        if uses_nnunet_loader(self.configuration_manager.configuration, self.settings["augmentation"]):
            is_deterministic = self.recipe.seed is not None and self.device.type == "cpu"
            with override_environment(**({"nnUNet_n_proc_DA": 0} if is_deterministic else {})):
                return super().get_dataloaders()
        training_cases, validation_cases = self.do_split()
        return self.create_loader(training_cases, training=True), self.create_loader(validation_cases, training=False)

    @cached_property
    def _patch_stages(self) -> list[PatchStage]:
        return list_patch_stages(self.configuration_manager.configuration)

    def get_patch_stage(self) -> PatchStage:
        """Counted back from the last epoch, so that even a training of few epochs ends on the full patch."""
        return self._patch_stages[math.ceil((self.current_epoch + 1) * len(self._patch_stages) / self.num_epochs) - 1]

    def create_batch_generator(self, case_names: list[str], *, training: bool) -> BatchGenerator:
        augmentation, configuration = self.settings["augmentation"] if training else "none", self.configuration_manager
        rotation, is_dummy_2d, initial_size, axes = self.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        masked_channels = tuple(np.flatnonzero(configuration.use_mask_for_norm).tolist())
        base = AugmentationPipeline(mirror_axes=axes or (), is_dummy_2d=is_dummy_2d, masked_channels=masked_channels)
        seed = np.random.randint(2**31) if self.recipe.seed is None else self.recipe.seed
        stage = self.get_patch_stage() if training and len(self._patch_stages) > 1 else self._patch_stages[-1]
        initial_size = np.ceil(np.multiply(initial_size, stage.patch_size) / configuration.patch_size).astype(int)
        return BatchGenerator(
            self.case_cache,
            case_names,
            derive_seed(seed, self.global_rank, training),
            build_pipeline(augmentation, base, rotation[1], self.settings.get("augmentation_strength", 1)),
            TargetEncoder(self.label_manager, self._get_deep_supervision_scales()),
            self.device,
            batch_size=int(self.batch_size * stage.batch_factor),
            patch_size=stage.patch_size if augmentation == "none" else initial_size,
            final_patch_size=stage.patch_size,
            oversample_foreground_percent=self.oversample_foreground_percent,
        )

    def create_loader(self, case_names: list[str], *, training: bool) -> Iterator[JsonDict]:
        """Return an iterator that starts at the first batch of `current_epoch`."""
        if training and (len(self._patch_stages) > 1 or self.recipe.phases):
            return self._iterate_stages(case_names)
        return self._create_stage_loader(case_names, training=training)

    def _iterate_stages(self, case_names: list[str]) -> Generator[JsonDict]:
        """Start a new loader whenever the patch grows, or a phase changes the sampling or the augmentation."""

        def get_stage() -> tuple[object, ...]:
            return self.get_patch_stage(), self.settings["oversampling"], self.settings.get("augmentation_strength")

        while True:
            stage = get_stage()
            with closing(self._create_stage_loader(case_names, training=True)) as batches:
                while get_stage() == stage:
                    yield next(batches)

    def _create_stage_loader(self, case_names: list[str], *, training: bool) -> Generator[JsonDict]:
        epoch_length = self.num_iterations_per_epoch if training else self.num_val_iterations_per_epoch
        generator = self.create_batch_generator(case_names, training=training)
        return iterate_batches(generator, self.current_epoch * epoch_length, count_loader_threads(self.device.type))

    def close_loaders(self) -> None:
        for loader in (self.dataloader_train, self.dataloader_val):
            if isinstance(loader, Generator):
                loader.close()
            elif hasattr(loader, "_finish"):
                loader._finish()
        self.dataloader_train = self.dataloader_val = None
