"""A cache of preprocessed cases in host memory."""

import math
import time
from collections.abc import Iterable
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager, convert_labelmap_to_one_hot

from nnunet_meta.nnunet_compat import count_location_bytes, load_preprocessed_case, open_preprocessed_dataset
from nnunet_meta.training.data.memory_budget import MemoryBudget
from nnunet_meta.utils.filesystem import JsonDict

# Loading all of a large dataset takes minutes, which would dominate a short training.
FIRST_PRELOAD_SECONDS = 3
LATER_PRELOAD_SECONDS = 0.5
PRELOAD_TIME_FRACTION = 0.1


class PreprocessedCase(NamedTuple):
    """Each array is a NumPy array if the case is cached, and otherwise reads from disk when sliced."""

    image: Any
    mask: Any
    previous_stage: Any
    properties: JsonDict

    @property
    def voxel_count(self) -> int:
        return math.prod(self.image.shape[1:])

    @property
    def mask_count(self) -> int:
        return 1 if self.previous_stage is None else 2

    def build_network_input(self, label_manager: LabelManager) -> torch.Tensor:
        arrays, labels = [self.image[:]], label_manager.foreground_labels
        if self.previous_stage is not None:
            arrays.append(convert_labelmap_to_one_hot(self.previous_stage[:], labels, np.float32))
        return torch.from_numpy(np.concatenate(arrays))


class CaseCache:
    """Opening a case takes longer than cropping a small patch, so the trainings of one process share a cache."""

    def __init__(self, directory: Path | str, previous_stage_directory: str | None = None) -> None:
        self._directory, self._previous_stage_directory = Path(directory), previous_stage_directory
        self._sibling_caches: dict[str, CaseCache] = {}
        self._cached_cases: dict[str, PreprocessedCase] = {}
        self._budget = MemoryBudget()
        self._pending_names: dict[str, None] = {}
        self._next_preload_time = 0.0

    @cached_property
    def nnunet_dataset(self) -> Any:
        return open_preprocessed_dataset(self._directory, self._previous_stage_directory)

    def get_cache_for_identifier(self, data_identifier: str) -> CaseCache:
        """Return the cache for another preprocessing of the same cases. It shares this cache's memory budget."""
        if data_identifier == self._directory.name:
            return self
        sibling = CaseCache(self._directory.with_name(data_identifier), self._previous_stage_directory)
        sibling._budget = self._budget
        return self._sibling_caches.setdefault(data_identifier, sibling)

    def __getitem__(self, name: str) -> PreprocessedCase:
        return self._cached_cases.get(name) or PreprocessedCase(*load_preprocessed_case(self.nnunet_dataset, name))

    def is_cached(self, name: str) -> bool:
        return name in self._cached_cases

    def preload_cases(self, names: Iterable[str]) -> None:
        """Load the cases that fit for up to `FIRST_PRELOAD_SECONDS`. `continue_preloading` loads the rest."""
        self._pending_names |= dict.fromkeys(filterfalse(self.is_cached, names))
        self._load_pending_cases(FIRST_PRELOAD_SECONDS)
        self._next_preload_time = time.monotonic() + FIRST_PRELOAD_SECONDS / PRELOAD_TIME_FRACTION

    def continue_preloading(self) -> None:
        """Call this frequently. It takes `PRELOAD_TIME_FRACTION` of the wall time until no case is pending."""
        if self._pending_names and (start := time.monotonic()) >= self._next_preload_time:
            self._load_pending_cases(LATER_PRELOAD_SECONDS)
            self._next_preload_time = start + (time.monotonic() - start) / PRELOAD_TIME_FRACTION

    def _load_pending_cases(self, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        for name in list(self._pending_names):
            del self._pending_names[name]
            *arrays, properties = self[name]
            byte_count = sum(getattr(array, "nbytes", 0) for array in arrays) + count_location_bytes(properties)
            if self._budget.try_reserve(byte_count):
                image, mask, previous_stage = (None if array is None else array[:] for array in arrays)
                self._cached_cases[name] = PreprocessedCase(image, mask, previous_stage, properties)
            if time.monotonic() >= deadline:
                break
