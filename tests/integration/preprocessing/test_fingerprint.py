import pytest
from nnunetv2.experiment_planning.dataset_fingerprint import fingerprint_extractor

from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.raw_files import list_training_files
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.nnunet_compat import patch_case_listing, patch_process_pools
from nnunet_meta.preprocessing.fingerprint import CappedFingerprintExtractor
from nnunet_meta.utils.filesystem import write_json

INTENSITIES = "foreground_intensity_properties_per_channel"


def extract_both_fingerprints(channel):
    dataset = write_dataset(generate_phantoms(15, 2), 1)
    write_json(dataset.raw / "dataset.json", dataset.read_dataset_json() | {"channel_names": {"0": channel}})
    with patch_process_pools(), patch_case_listing(lambda: list_training_files(dataset)):
        extractors = CappedFingerprintExtractor, fingerprint_extractor.DatasetFingerprintExtractor
        return [extractor(dataset.name, 1).run(overwrite_existing=True) for extractor in extractors]


def test_fingerprint_of_ct_equals_nnunet():
    actual, default = extract_both_fingerprints("CT")
    assert actual == default


def test_capped_fingerprint_keeps_extremes_and_planning_inputs():
    actual, default = extract_both_fingerprints("T1")
    sampled, expected = actual.pop(INTENSITIES)[0], default.pop(INTENSITIES)[0]
    assert actual == default
    assert (sampled["min"], sampled["max"]) == (expected["min"], expected["max"])
    assert sampled != expected
    assert sampled == pytest.approx(expected, abs=0.05 * expected["std"])
