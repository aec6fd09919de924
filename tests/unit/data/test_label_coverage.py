import numpy as np

from nnunet_meta.data.label_coverage import LabelCoverage
from nnunet_meta.data.splits import Fold


def build_coverage(values_by_case):
    return LabelCoverage({"whole": (1, 2), "core": (2,)}, lambda case: np.array([-1, 0, values_by_case[case]]))


def test_cover_labels_puts_cases_with_new_labels_first():
    coverage = build_coverage({"a": 0, "b": 1, "c": 1, "d": 2})
    # Case e has no mask, so reading it would raise KeyError.
    assert coverage.cover_labels(Fold(train=[], val=list("abcde")), None).val == list("bdace")
    assert coverage.find_missing_labels("abc") == {"core"}


def test_cover_labels_moves_a_whole_patient_into_a_split_without_foreground():
    coverage = build_coverage({"a": 0, "b1": 0, "b2": 2, "c": 2})
    split = coverage.cover_labels(Fold(train=["b1", "b2", "c"], val=["a"]), {"b1": "b", "b2": "b"})
    assert split == Fold(train=["c"], val=["b2", "a", "b1"])
    assert coverage.cover_labels(split := Fold(train=["c"], val=["a"]), None) == split
