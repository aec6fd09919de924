import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from nnunet_meta.data.raw_files import list_training_files
from nnunet_meta.data.source import read_scan
from nnunet_meta.preprocessing import brain_check
from nnunet_meta.recipe.paper_recipe import describe_departures
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.support import (
    CPU,
    TINY_RECIPE,
    build_trainer,
    hash_directory,
    open_search,
    read_base_plans,
    run_command,
)
from tests.helpers.workers import complete_search

DOGHNN_TRAINER = "nnUNetTrainerDOGHNN"


def get_data_directory(dataset, plans_path):
    return dataset.preprocessed / read_json(plans_path)["configurations"]["2d"]["data_identifier"]


def edit_scan(path, edit):
    scan = read_scan(path)
    replace(scan, voxels=np.ascontiguousarray(edit(scan.voxels)), file=None).save(path)


def test_nnunet_commands_preprocess_and_predict_like_training(dataset, tmp_path):
    steps = {"gaussian": 0.5, "edge_filter": 1, "image_size": [48, 40]}
    plans_path = plan(1, method="doghnn", set={**TINY_RECIPE, **steps, "seed": 0})
    shutil.rmtree(get_data_directory(dataset, plans_path))
    run_command("nnUNetv2_preprocess", "-d", 1, "-plans_name", "MetaPlans", "-c", "2d", "-np", 1)
    trainer = build_trainer(plans_path, trainer=DOGHNN_TRAINER)
    trainer.run_training()
    case, model = trainer.do_split()[1][0], dataset.get_model_directory(DOGHNN_TRAINER, "MetaPlans", "2d")
    trained_on = trainer.case_cache[case]
    assert trained_on.image.shape == (1, 1, 48, 40)

    (tmp_path / "scans").mkdir()
    shutil.copy(dataset.raw / "imagesTr" / f"{case}_0000.nii.gz", tmp_path / "scans")
    flags = f"-d 1 -c 2d -f 0 -tr {DOGHNN_TRAINER} -p MetaPlans -device cpu -npp 0 -nps 0".split()
    run_command("nnUNetv2_predict", "-i", tmp_path / "scans", "-o", tmp_path / "masks", *flags, "--save_probabilities")
    actual = np.load(tmp_path / "masks" / f"{case}.npz")["probabilities"]

    predictor = nnUNetPredictor(device=CPU, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), (0,))

    def predict_probabilities(image):
        logits = predictor.predict_logits_from_preprocessed_data(torch.from_numpy(image[:]))
        resized = predictor.configuration_manager.resampling_fn_probabilities(
            logits, (1, 32, 32), [999, 1, 1], [999, 1, 1]
        )
        return predictor.label_manager.apply_inference_nonlin(resized).numpy()

    assert np.array_equal(actual, predict_probabilities(trained_on.image))
    other = plan(1, name="Other", method="doghnn", set={**TINY_RECIPE, **steps, "median": "none"})
    assert not np.array_equal(actual, predict_probabilities(CaseCache(get_data_directory(dataset, other))[case].image))


def test_plan_shares_data_directory_only_between_equal_steps(dataset):
    before = hash_directory(dataset.preprocessed)
    first = get_data_directory(dataset, plan(1, name="A", set={"median": 3}))
    inode = first.stat().st_ino
    assert get_data_directory(dataset, plan(1, name="B", set={"median": 3, "lr": 0.1})) == first
    second = get_data_directory(dataset, plan(1, name="C", set={"median": 5}))
    case = dataset.list_training_cases()[0]
    assert not np.array_equal(CaseCache(first)[case].image[:], CaseCache(second)[case].image[:])
    assert first.stat().st_ino == inode
    assert before.items() <= hash_directory(dataset.preprocessed).items()


def test_changed_scan_stops_training_and_is_preprocessed_again(dataset):
    keys, case = {**TINY_RECIPE, "scaling": "case"}, dataset.list_training_cases()[3]
    plans_path, scan = plan(1, set=keys), dataset.raw / "imagesTr" / f"{case}_0000.nii.gz"
    old = CaseCache(get_data_directory(dataset, plans_path))[case].image[:]
    os.utime(dataset.raw / "imagesTr" / f"{dataset.list_training_cases()[0]}_0000.nii.gz", (0, 0))
    edit_scan(scan, np.negative)
    with pytest.raises(UserError, match=rf", {case} are missing, or come from other.*nnUNetv2_preprocess -d 1"):
        build_trainer(plans_path).run_training()
    plan(1, set=keys)
    assert CaseCache(get_data_directory(dataset, plans_path))[case].image[:] == pytest.approx(1 - old, abs=1e-5)

    edit_scan(dataset.raw / "labelsTr" / f"{case}.nii.gz", np.fliplr)
    with pytest.raises(UserError, match=f"raw labels of {case} have changed"):
        plan(1, set=keys)


def test_plan_needs_raw_scans_only_for_new_steps(dataset):
    plan(1, set={"median": 3})
    shutil.rmtree(dataset.raw)
    plan(1, name="Again", set={"median": 3})
    with pytest.raises(UserError, match=r"need the raw scans.*preprocessing=stock"):
        plan(1, name="CSO", method="cso-resnet-unet", set=TINY_RECIPE)


def test_trainer_on_default_plans_names_command_for_its_preprocessing(dataset):
    configuration = build_trainer(plan(1, set=TINY_RECIPE), trainer=DOGHNN_TRAINER).configuration_manager.configuration
    assert configuration["data_identifier"] == "nnUNetPlans_2d"
    assert f"plan -d {dataset.name} -c 2d --method doghnn" in " ".join(describe_departures(configuration))


def test_search_applies_method_preprocessing_only_to_candidates(dataset, monkeypatch):
    session, read = open_search(method="pso-ga-unet", trials=2, set={**TINY_RECIPE, "median": 3}), set()
    original_getitem = CaseCache.__getitem__
    monkeypatch.setattr(
        CaseCache, "__getitem__", lambda self, case: read.add(self._directory) or original_getitem(self, case)
    )
    complete_search(session)
    baseline = read_json(session.search.get_confirmed_model_directory(0) / "plans.json")["configurations"]["2d"]
    assert (baseline["preprocessor_name"], baseline["data_identifier"]) == ("DefaultPreprocessor", "nnUNetPlans_2d")
    assert read == {
        dataset.preprocessed / "nnUNetPlans_2d",
        get_data_directory(dataset, dataset.get_plans_path("MetaPlans")),
    }
    assert len(read) == 2


def test_preprocessor_uses_and_requires_brain_mask_channel(dataset):
    base = read_base_plans(dataset)
    base.dataset_json["channel_names"]["1"] = "Brain mask"
    base.plans["foreground_intensity_properties_per_channel"]["1"] = {}
    for key in ("normalization_schemes", "use_mask_for_norm"):
        base.configuration[key] *= 2
    plans = PlansManager(base.build_plans(base.resolve_recipe(Recipe(brain_mask="auto")), "Masked"))
    configuration = plans.get_configuration("2d")

    def preprocess_channels(*channels, labels=None):
        arguments = {"spacing": [999, 1, 1]}, plans, configuration, base.dataset_json
        return configuration.preprocessor_class(False).run_case_npy(np.stack(channels), labels, *arguments)[0]

    image = np.random.default_rng(0).uniform(1, 9, (1, 32, 32))
    brain = np.pad(np.full((1, 20, 20), 255), [(0, 0), (6, 6), (6, 6)])
    result, inside = preprocess_channels(image, brain), brain > 0
    assert np.array_equal(result[1], inside)
    assert np.array_equal(result[0] != 0, inside)
    assert (result[0][inside].mean(), result[0][inside].std()) == pytest.approx((0, 1), abs=1e-5)
    assert np.array_equal(result, preprocess_channels(image, brain, labels=np.ones((1, 1, 32, 32), np.int8)))
    with pytest.raises(UserError, match="ends in _0001 is the brain mask"):
        preprocess_channels(image)
    with pytest.raises(UserError, match="is empty"):
        preprocess_channels(image, 0 * brain)


def test_plan_rejects_implicit_brain_mask_that_erases_labels(dataset, monkeypatch):
    monkeypatch.setattr(brain_check, "get_brain_mask", lambda channels, *_: np.indices(channels.shape[1:])[1] < 16)
    with pytest.raises(UserError, match=rf"would erase .*% .* in {len(list_training_files(dataset))} sampled cases"):
        plan(1, method="doghnn", set=TINY_RECIPE)
    assert not dataset.get_plans_path("MetaPlans").exists()
    assert get_data_directory(dataset, plan(1, method="doghnn", set={**TINY_RECIPE, "brain_mask": "auto"})).is_dir()
