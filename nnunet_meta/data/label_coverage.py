"""Which labels the cases of a split contain. A split without a label can neither train nor score it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.data.grouping import group_by_patient
from nnunet_meta.data.patients import Patients
from nnunet_meta.data.splits import Fold


class LabelCoverage:
    """Reads each mask at most once, and stops as soon as every label has been seen."""

    def __init__(self, regions: Mapping[str, Sequence[int]], read_mask: Callable[[str], NDArray[Any]]) -> None:
        """`regions` maps each label's name to its values, and `read_mask` takes a case's name."""
        self._regions, self._read_mask = regions, read_mask
        self._labels_by_case: dict[str, set[str]] = {}

    def get_labels(self, case: str) -> set[str]:
        if case not in self._labels_by_case:
            mask = self._read_mask(case)
            present = set(np.unique(mask[mask > 0]).tolist())
            self._labels_by_case[case] = {
                name for name, values in self._regions.items() if present.intersection(values)
            }
        return self._labels_by_case[case]

    def find_missing_labels(self, cases: Iterable[str]) -> set[str]:
        return set(self._regions).difference(*map(self.get_labels, self._select_covering_cases(cases)))

    def cover_labels(self, split: Fold, patients: Patients | None) -> Fold:
        """Orders `split.val` so that a short prefix contains all of its labels.

        If it has no foreground, every model would score 0. It then gets one of the training patients with
        foreground, provided that there are two.
        """
        training, validation = split.train, split.val
        if not any(map(self.get_labels, validation)):
            groups = (
                cases for cases in group_by_patient(training, patients).values() if any(map(self.get_labels, cases))
            )
            if len(donors := list(islice(groups, 2))) == 2:
                training, validation = [case for case in training if case not in donors[0]], validation + donors[0]
        return Fold(train=training, val=list(dict.fromkeys([*self._select_covering_cases(validation), *validation])))

    def _select_covering_cases(self, cases: Iterable[str]) -> Iterator[str]:
        """Each case that contains a label which no earlier one does."""
        missing = set(self._regions)
        for case in cases:
            if not missing:
                return
            if missing & (labels := self.get_labels(case)):
                missing -= labels
                yield case
