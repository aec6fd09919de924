"""nnU-Net's own commands accept every converter's output."""

from importlib.metadata import entry_points
from multiprocessing import dummy

import pytest
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.run.run_training import run_training
from nnunetv2.training.logging.nnunet_logger import MetaLogger
from nnunetv2.utilities import utils

from nnunet_meta.commands.convert import convert
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers import downloads
from tests.helpers.downloads import check_splits, list_labeled_cases, read_splits
from tests.helpers.nnunet_commands import limit_to_two_steps, run_nnunet_command
from tests.helpers.paths import require_real_data
from tests.helpers.support import CPU

# Each kind, its options and the configuration to train.
CONVERSIONS = [
    ("brats", {}, "3d_fullres"),
    ("busi", {}, "2d"),
    ("fbts", {"classes": True}, "2d"),
    ("isic", {}, "2d"),
    ("lidc", {}, "3d_fullres"),
    ("lidc", {"slices": True}, "2d"),
    ("luna16", {}, "3d_fullres"),
    ("lungs2d", {}, "2d"),
    ("msd", {}, "3d_fullres"),
    ("pairs", downloads.PAIRS_OPTIONS, "3d_fullres"),
    ("ph2", {}, "2d"),
    ("wmh", {}, "2d"),
]


@pytest.fixture(autouse=True)
def shorten_nnunet_commands(monkeypatch):
    analyze_case = DatasetFingerprintExtractor.analyze_case
    # By default it samples 100 million intensities per channel, whatever the dataset's size.
    monkeypatch.setattr(
        DatasetFingerprintExtractor, "analyze_case", staticmethod(lambda *args: analyze_case(*args[:3]))
    )
    monkeypatch.setattr(utils, "Pool", dummy.Pool)
    monkeypatch.setattr("multiprocessing.get_context", lambda _: dummy)
    monkeypatch.setattr(MetaLogger, "plot_progress_png", lambda *_: None)
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")


def check_integrity_output(output):
    assert "verify_dataset_integrity Done" in output
    assert "warning" not in output.lower()


def test_conversions_cover_every_converter():
    points = entry_points(group="nnunet_meta.converters")
    assert {kind for kind, *_ in CONVERSIONS} == {point.name for point in points if point.dist.name == "nnunet-meta"}


@pytest.mark.parametrize(("kind", "options", "configuration"), CONVERSIONS)
def test_nnunet_verifies_plans_and_trains(tmp_path, capsys, kind, options, configuration):
    dataset = convert(kind, getattr(downloads, f"write_{kind}")(tmp_path / kind), 1, **options)
    arguments = ["-d", 1, "--verify_dataset_integrity", "-c", configuration, "-np", 1, "-npfp", 1]
    run_nnunet_command("nnUNetv2_plan_and_preprocess", *arguments)
    check_integrity_output(capsys.readouterr().out)

    # The network's width is independent of the dataset, and dominates the time.
    plans = read_json(plans_path := dataset.get_plans_path("nnUNetPlans"))
    architecture = plans["configurations"][configuration]["architecture"]["arch_kwargs"]
    architecture["features_per_stage"] = [2] * architecture["n_stages"]
    write_json(plans_path, plans)
    with limit_to_two_steps():
        run_training("1", configuration, 0, device=CPU)
    validation = dataset.get_model_directory("nnUNetTrainer", "nnUNetPlans", configuration) / "fold_0/validation"
    assert dataset.list_cases(validation) == read_splits(dataset)[0].val
    assert read_json(validation / "summary.json")["mean"]


@pytest.mark.parametrize(
    ("kind", "name", "case_count", "patient_counts"),
    [("fbts", "fbts-128", 1150, (99, 24)), ("msd", "hippocampus", 209, (109, 27))],
)
def test_nnunet_verifies_real_scans(capsys, kind, name, case_count, patient_counts):
    dataset = convert(kind, require_real_data(name), 1)
    assert len(list_labeled_cases(dataset)) == case_count
    assert check_splits(dataset) == patient_counts
    run_nnunet_command("nnUNetv2_extract_fingerprint", "-d", 1, "--verify_dataset_integrity", "-np", 1)
    check_integrity_output(capsys.readouterr().out)
