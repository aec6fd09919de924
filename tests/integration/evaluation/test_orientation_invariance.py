"""`lesions`, `evaluate` and `fuse` give equal results for every stored axis order."""

from itertools import permutations

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta.apps.lesions.detector import compute_prominence, list_lesions
from nnunet_meta.commands import fuse
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.io.orientation import reorient_array
from nnunet_meta.io.scan import Scan, reorient_scan
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.synthetic_images import generate_head
from tests.helpers.synthetic_members import ONE_LABEL, SyntheticCohort, make_noisy_logits


def test_lesion_detection_is_invariant_to_axis_order():
    scan = Scan.spaced(generate_head()[0].repeat(2, axis=0)[11:-10, 1:], (2, 2, 2))
    expected = compute_prominence(scan, None, 1)
    expected_lesions = list_lesions(Scan((expected > 1.7).view(np.uint8), scan.grid))
    assert expected_lesions
    reoriented = reorient_scan(scan, "ASR")
    prominence = compute_prominence(reoriented, None, 1)
    assert np.array_equal(reorient_array(prominence, "ASR", "LPS"), expected)
    assert list_lesions(Scan((prominence > 1.7).view(np.uint8), reoriented.grid)) == expected_lesions


def reorient_masks(directory, orientation):
    for path in directory.glob("*.nii.gz"):
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), orientation), path)


def write_member(cohort, name, reader, orientation, seed):
    """Its probabilities are the same in space for every `reader` and `orientation`."""
    directory = cohort.write_member(name, make_noisy_logits(1, 1, seed))
    write_json(directory / "plans.json", read_json(directory / "plans.json") | {"image_reader_writer": reader})
    reorient_masks(directory, orientation)
    for path in directory.glob("*.npz"):
        target = "RAS" if "Reorient" in reader else orientation
        np.savez_compressed(path, probabilities=reorient_array(np.load(path)["probabilities"], "LPS", target))
    return directory


@pytest.fixture
def cohort(tmp_path):
    return SyntheticCohort(tmp_path, ONE_LABEL, case_count=2, shape=(10, 14, 12))


@pytest.mark.parametrize("reader", ["SimpleITKIO", "SimpleITKIOWithReorient"])
def test_evaluate_aligns_predictions_to_references(cohort, reader):
    def compute_means(directory):
        return evaluate(cohort.references, directory, metrics=["dice", "hd", "auc"])["mean"]

    expected = compute_means(write_member(cohort, "stored", "SimpleITKIO", "LPS", 0))
    assert all(0.8 < scores["auc"] < 1 for scores in expected.values())
    assert compute_means(write_member(cohort, "reoriented", reader, "ASL", 0)) == expected


@pytest.mark.parametrize("readers", [*permutations(["SimpleITKIO", "SimpleITKIOWithReorient"])])
def test_fuse_aligns_members_of_different_readers(cohort, readers):
    fuse.apply(
        [write_member(cohort, f"a{seed}", "SimpleITKIO", "LPS", seed) for seed in (0, 1)], cohort.directory / "a"
    )
    orientations = "ASL", "RIP"
    members = [write_member(cohort, f"b{seed}", readers[seed], orientations[seed], seed) for seed in (0, 1)]
    fuse.apply(members, cohort.directory / "b")
    for case in cohort.cases:
        expected, fused = (sitk.ReadImage(cohort.directory / name / f"{case}.nii.gz") for name in "ab")
        assert fused.IsSameImageGeometryAs(sitk.DICOMOrient(expected, "ASL"))
        assert sitk.Hash(fused) == sitk.Hash(sitk.DICOMOrient(expected, "ASL"))
