"""nnU-Net's formats, our patches of it, and the differences between its releases. CI runs this on 2.8 and 2.9."""

import os
import pickle
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import entry_points
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.postprocessing.remove_connected_components import apply_postprocessing
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_meta import UserError, nnunet_compat
from nnunet_meta.commands.plan import plan
from nnunet_meta.commands.predict import predict
from nnunet_meta.commands.run import run
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.model_directory import FoldDirectory, ModelDirectory
from nnunet_meta.data.raw_files import list_training_files
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.holdout.prediction import load_predictor
from nnunet_meta.inference.model import Model
from nnunet_meta.inference.predictor import BatchedPredictor
from nnunet_meta.nnunet_compat import (
    BEST_CHECKPOINT,
    FINAL_CHECKPOINT,
    FINGERPRINT_FILE,
    LATEST_CHECKPOINT,
    PROPERTIES_SUFFIXES,
    cache_state_dict,
    find_checkpoint,
    find_properties,
    get_checkpoint_path,
    is_release_28,
    patch_case_listing,
    read_checkpoint,
    read_postprocessing,
    read_properties,
    write_properties,
)
from nnunet_meta.search.workers.process import install_stop_handler
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.validation import ValidationScore
from nnunet_meta.utils.filesystem import read_json, write_json
from nnunet_meta.workflows.fixed_budget_training import read_training_seconds
from nnunet_meta.workflows.next_commands import format_postprocess_command
from tests.helpers.nnunet_commands import run_nnunet_command
from tests.helpers.support import (
    CPU,
    RESENC,
    TINY_RECIPE,
    TRAINER,
    build_trainer,
    flatten_weights,
    open_tiny_trainer,
    read_base_plans,
)

requires_release_29 = pytest.mark.skipif(is_release_28(), reason="needs nnU-Net 2.9")


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def train_tiny_model(name="MetaPlans", **keys):
    trainer = build_trainer(plan(1, name=name, set=TINY_RECIPE | keys))
    trainer.run_training()
    return Path(trainer.output_folder_base)


def test_checkpoints_are_found_by_stem_in_either_format(tmp_path):
    names = ["fold_0/checkpoint_final.pth", "fold_1/checkpoint_final.safetensors", "fold_1/checkpoint_final.pth"]
    for name in (*names, "fold_2/checkpoint_latest.safetensors.tmp", "fold_2/weights.ckpt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    old, new, superseded = (tmp_path / name for name in names)
    assert ModelDirectory(tmp_path).find_checkpoints() == {"0": old, "1": new}
    assert ModelDirectory(tmp_path).find_checkpoints("checkpoint_final.safetensors") == {"0": old, "1": new}
    assert ModelDirectory(tmp_path).find_checkpoints("checkpoint_final.pth") == {"0": old, "1": superseded}
    assert list(ModelDirectory(tmp_path).find_checkpoints("weights.ckpt")) == ["2"]
    assert set(ModelDirectory(tmp_path).list_checkpoints()) == {old, new, superseded}


def test_read_checkpoint_loads_pth_with_numpy_scalars(tmp_path):
    content = {"logging": [np.float32(0.5), np.float64(2), np.int64(3), np.True_], "device": CPU}
    torch.save(content, tmp_path / "checkpoint.pth")
    assert read_checkpoint(tmp_path / "checkpoint.pth", "logging") == content


def test_checkpoint_readers_run_no_pickled_code(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    model, marker = train_tiny_model(), tmp_path / "marker"
    shutil.rmtree(fold := model / "fold_0")
    fold.mkdir()
    torch.save({"logging": CreatesFileWhenUnpickled(marker)}, fold / "checkpoint_final.pth")
    for read in (
        lambda: Model(model, device="cpu"),
        lambda: load_predictor(model, [0], "cpu"),
        lambda: read_training_seconds(FoldDirectory(fold)),
        lambda: maybe_load_checkpoint(build_trainer(dataset.get_plans_path("MetaPlans")), True, False),
    ):
        with pytest.raises(UserError, match="Loading such objects can run code"):
            read()
    assert not marker.exists()


def test_property_readers_run_no_pickled_code(dataset, tmp_path):
    directory, case = dataset.preprocessed / "nnUNetPlans_2d", dataset.list_training_cases()[0]
    find_properties(directory, case).unlink()
    (directory / f"{case}.pkl").write_bytes(pickle.dumps(CreatesFileWhenUnpickled(tmp_path / "marker")))
    for read in (lambda: plan(1), lambda: CaseCache(directory)[case]):
        with pytest.raises(UserError, match="Loading such objects can run code"):
            read()
    assert not (tmp_path / "marker").exists()


def test_read_properties_names_truncated_file(tmp_path):
    write_properties(tmp_path, "case", {})
    (path := find_properties(tmp_path, "case")).write_bytes(b"")
    with pytest.raises(UserError, match=f"{path.name}.* damaged"):
        read_properties(tmp_path, "case")


def test_properties_round_trip_in_the_installed_releases_format(tmp_path):
    properties = {"spacing": [np.float64(999), 1.0], "origin": (0.0, 1.0), "affine": np.eye(2)}
    write_properties(tmp_path, "case", properties)
    assert [path.name for path in tmp_path.iterdir()] == ["case.pkl" if is_release_28() else "case_properties.json"]
    np.testing.assert_equal(read_properties(tmp_path, "case"), properties)


def test_save_checkpoint_syncs_before_replacing_old_file(dataset, monkeypatch):
    trainer = build_trainer(plan(1, set=TINY_RECIPE))
    trainer.initialize()
    path, was_visible = get_checkpoint_path(trainer.output_folder, LATEST_CHECKPOINT), []
    monkeypatch.setattr(os, "fsync", lambda _: was_visible.append(path.exists()))
    trainer.save_checkpoint(str(path))
    assert was_visible == [False]
    assert "optimizer_state" in read_checkpoint(path, "optimizer_state")
    trainer.save_checkpoint(str(path.with_name(FINAL_CHECKPOINT)))
    final = read_checkpoint(find_checkpoint(path.parent), "optimizer_state")
    assert ("optimizer_state" in final) == is_release_28()
    assert not list(path.parent.glob(".*"))


def test_cache_state_dict_builds_it_once():
    network = torch.nn.Linear(1, 1)
    with cache_state_dict(network):
        assert network.state_dict() is network.state_dict()
    assert network.state_dict() is not network.state_dict()


def test_plan_overwrite_removes_finished_model(dataset):
    model = train_tiny_model()
    with pytest.raises(UserError, match="is taken"):
        plan(1, set=TINY_RECIPE | {"lr": 0.1})
    plan(1, set=TINY_RECIPE | {"lr": 0.1}, overwrite=True)
    assert not model.exists()


def test_resumed_early_stopping_restores_best_epoch_from_before_interruption(dataset, monkeypatch):
    plans_path, scores, weights = (
        plan(1, set=TINY_RECIPE | {"epochs": 9, "early_stopping": 2}),
        iter([0.6, None, 0.5, 0.4]),
        [],
    )

    def score_cases(trainer, _):
        if (dice := next(scores)) is None:
            raise KeyboardInterrupt
        weights.append(flatten_weights(trainer.network))
        return ValidationScore(dice, 0, {})

    monkeypatch.setattr("nnunet_meta.training.validation.ValidationMixin.score_cases", score_cases)
    with pytest.raises(KeyboardInterrupt):
        build_trainer(plans_path).run_training()
    maybe_load_checkpoint(resumed := build_trainer(plans_path), continue_training=True, validation_only=False)
    resumed.run_training()
    assert len(weights) == 3
    assert torch.equal(flatten_weights(resumed.network), weights[0])


def test_training_seconds_come_from_the_newest_checkpoint(tmp_path):
    for name, ends in ((LATEST_CHECKPOINT, [12]), (BEST_CHECKPOINT, [12, 25])):
        log = {"epoch_start_timestamps": [10, 20], "epoch_end_timestamps": ends}
        torch.save({"logging": log}, tmp_path / f"{name}.pth")
    assert read_training_seconds(FoldDirectory(tmp_path)) == 7


@pytest.fixture
def stop_requests():
    requests = []
    previous_handlers = install_stop_handler(lambda: requests.append(True))
    yield requests
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


@requires_release_29
def test_sigusr1_saves_and_stops_a_training_which_then_resumes(dataset, stop_requests):
    trainer = build_trainer(plans_path := plan(1, set=TINY_RECIPE))
    trainer.on_validation_epoch_start = lambda: signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(SystemExit, match="0"):
        trainer.run_training()
    assert not find_checkpoint(trainer.output_folder)
    maybe_load_checkpoint(resumed := build_trainer(plans_path), continue_training=True, validation_only=False)
    assert resumed.current_epoch == 1
    assert find_checkpoint(trainer.output_folder, LATEST_CHECKPOINT)


def test_sigusr1_reaches_a_workers_handler_during_a_trial(dataset, stop_requests):
    with open_tiny_trainer(dataset) as trainer:
        trainer.on_epoch_start()
        signal.raise_signal(signal.SIGUSR1)
    assert stop_requests == [True]


def test_trainer_can_be_built_outside_main_thread(dataset):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(build_trainer, plan(1, set=TINY_RECIPE)).result().global_rank == 0


def test_preprocessing_without_sampling_locations_is_unfinished(dataset):
    directory, case = dataset.preprocessed / "nnUNetPlans_2d", dataset.list_training_cases()[0]
    shutil.rmtree(directory / "fg_sampling", ignore_errors=True)
    properties = read_properties(directory, case)
    properties.pop("class_locations", None)
    write_properties(directory, case, properties)
    with pytest.raises(UserError, match="lacks the foreground sampling locations"):
        plan(1)


def test_planning_uses_threads_and_accepts_zero_loader_processes(monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    write_dataset(generate_phantoms(15, 1), 1)
    with patch("multiprocessing.get_context", side_effect=AssertionError("a process pool was started")):
        assert plan(1, set=TINY_RECIPE).is_file()


def test_patched_case_listing_equals_nnunets(dataset):
    arguments = str(dataset.raw), dataset.read_dataset_json()
    with patch_case_listing(lambda: list_training_files(dataset)):
        listed = get_filenames_of_train_images_and_targets(*arguments)
    with patch("nnunetv2.utilities.utils.Pool", ThreadPool, create=True):
        assert listed == get_filenames_of_train_images_and_targets(*arguments)


def test_predictor_leaves_cudnn_autotuning_off(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    BatchedPredictor(torch.device("cuda"))
    assert not torch.backends.cudnn.benchmark


def test_postprocessing_is_read_from_json_and_the_printed_command_applies_it(dataset, tmp_path):
    for name in ("references", "predictions"):
        (tmp_path / name).mkdir()
        mask = np.zeros((8, 8), np.uint8)
        mask[:3, :3], mask[3, :3], mask[7, 7] = 1, 2, name == "predictions"
        sitk.WriteImage(sitk.GetImageFromArray(mask), tmp_path / name / "case.nii.gz")
    shutil.copy(dataset.get_plans_path("nnUNetPlans"), tmp_path / "predictions" / "plans.json")
    shutil.copy(dataset.raw / "dataset.json", tmp_path / "predictions")
    run_nnunet_command(
        "nnUNetv2_determine_postprocessing", "-i", tmp_path / "predictions", "-ref", tmp_path / "references"
    )

    postprocessing_path, expected = tmp_path / "predictions" / "postprocessing.json", mask * (np.indices((8, 8))[0] < 7)
    assert np.array_equal(apply_postprocessing(mask[None], *read_postprocessing(postprocessing_path))[0], expected)
    run_nnunet_command(*format_postprocess_command(tmp_path / "predictions", postprocessing_path).split())
    cleaned = sitk.ReadImage(tmp_path / "predictions_postprocessed" / "case.nii.gz")
    assert np.array_equal(sitk.GetArrayFromImage(cleaned), expected)


def test_predict_recognizes_properties_files_of_both_releases(dataset, tmp_path):
    options = {"model": train_tiny_model(), "device": "cpu", "save_probabilities": True}
    images, output, case = dataset.raw / "imagesTs", tmp_path / "masks", dataset.list_test_cases()[0]
    model = ("-d", 1, "-c", "2d", "-tr", TRAINER, "-p", "MetaPlans", "-f", 0, "-device", "cpu", "-npp", 0, "-nps", 0)
    run_nnunet_command("nnUNetv2_predict", "-i", images, "-o", output, *model, "--save_probabilities")
    for path in output.glob(f"{case}*"):
        path.unlink()
    assert predict(images, output, **options, continue_prediction=True)["predicted"] == [case]
    assert predict(images, output, **options, continue_prediction=True)["predicted"] == []
    (images / f"{dataset.list_test_cases()[1]}_0000.nii.gz").touch()
    with pytest.raises(UserError, match="did not write"):
        predict(images, output, **options, continue_prediction=True)

    predict(images, output := tmp_path / "own", **options)
    assert find_properties(output, case)
    predict(images, output, **options | {"save_probabilities": False}, overwrite=True)
    assert not [suffix for suffix in (".npz", *PROPERTIES_SUFFIXES) if (output / (case + suffix)).exists()]


def test_package_is_registered_as_trusted_nnunet_plugin():
    assert "nnunet_meta" in [point.module for point in entry_points(group="nnunetv2.plugins")]


@pytest.mark.parametrize("orientation", ["RAS", "LPS"])
def test_trainer_rejects_data_preprocessed_in_another_orientation(orientation):
    dataset = write_dataset(generate_phantoms(15, 1, (8, 12, 12)), 1)
    for path in dataset.raw.glob("*Tr/*"):
        sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(path), orientation), path)

    def plan_with_reader(reader, name):
        dataset_json = read_json(dataset.raw / "dataset.json") | {"overwrite_image_reader_writer": reader}
        write_json(dataset.raw / "dataset.json", dataset_json)
        shutil.rmtree(dataset.preprocessed, ignore_errors=True)
        return plan(1, "2d", name=name, set=TINY_RECIPE)

    old_plans = read_json(plan_with_reader("SimpleITKIO", "Old"))
    plan_with_reader("SimpleITKIOWithReorient", "New")
    write_json(dataset.get_plans_path("Old"), old_plans)
    with pytest.raises(UserError, match="holds a recipe for 2d under another image_reader_writer"):
        plan(1, "3d_fullres", name="Old", set=TINY_RECIPE)
    if orientation == "LPS":
        with pytest.raises(UserError, match=r"read images with SimpleITKIO, but .* in another orientation"):
            build_trainer(dataset.get_plans_path("Old")).run_training()
        plan(1, "2d", name="Old", set=TINY_RECIPE, overwrite=True)
    build_trainer(dataset.get_plans_path("Old")).run_training()
    assert ModelDirectory(dataset.get_model_directory(TRAINER, "Old", "2d")).find_checkpoints()


def test_release_28_rejects_files_of_release_29_and_names_version(dataset, monkeypatch):
    model, directory = train_tiny_model("Earlier"), dataset.preprocessed / "nnUNetPlans_2d"
    find_checkpoint(model / "fold_0").rename(model / "fold_0" / "checkpoint_final.safetensors")
    (directory / f"{dataset.list_training_cases()[0]}_properties.json").touch()
    fingerprint = read_json(dataset.preprocessed / FINGERPRINT_FILE)
    write_json(dataset.preprocessed / FINGERPRINT_FILE, fingerprint | {"image_reader_writer": "SimpleITKIO"})
    dataset.get_plans_path(RESENC).unlink()
    monkeypatch.setattr(nnunet_compat, "get_nnunet_version", lambda: "2.8.1")
    for command in (
        lambda: Model(model),
        lambda: Model(model, checkpoint="checkpoint_final.safetensors"),
        lambda: run(1, baseline=model, trials=2),
        lambda: build_trainer(dataset.get_plans_path("Earlier")),
        lambda: build_trainer(dataset.get_plans_path("nnUNetPlans")).run_training(),
        lambda: plan(1),
        lambda: read_base_plans(dataset, RESENC),
    ):
        with pytest.raises(UserError, match=r"nnU-Net 2\.9 or later, and nnunetv2 2\.8\.1 .*pip install --upgrade"):
            command()
