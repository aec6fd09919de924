"""Changes to raw data or to a model are detected by everything that derives from them."""

import os
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from nnunet_meta.commands.report import report
from nnunet_meta.commands.run import run
from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.nnunet_compat import POSTPROCESSING_FILE, find_properties
from nnunet_meta.preprocessing.cache_manifest import SOURCES_DIRECTORY
from nnunet_meta.utils.filesystem import read_json, write_json
from nnunet_meta.workflows.postprocessing import select_postprocessing
from tests.helpers.support import TINY_RECIPE, build_trainer, hash_directory, open_search
from tests.helpers.workers import complete_search


def edit_voxels(path, function):
    image = sitk.ReadImage(path)
    edited = sitk.GetImageFromArray(function(sitk.GetArrayFromImage(image)))
    if edited.GetSize() == image.GetSize():
        edited.CopyInformation(image)
    sitk.WriteImage(edited, path)


def flip_mask(dataset, case):
    edit_voxels(dataset.raw / "labelsTr" / f"{case}.nii.gz", np.fliplr)


def flip_image(dataset, case):
    edit_voxels(dataset.raw / "imagesTr" / f"{case}_0000.nii.gz", np.fliplr)


def add_case(dataset, case):
    shutil.copy(dataset.raw / "labelsTr" / f"{case}.nii.gz", dataset.raw / "labelsTr" / "new.nii.gz")
    shutil.copy(dataset.raw / "imagesTr" / f"{case}_0000.nii.gz", dataset.raw / "imagesTr" / "new_0000.nii.gz")


def remove_case(dataset, case):
    for path in dataset.raw.glob(f"*Tr/{case}*"):
        path.unlink()


def add_label(dataset, _):
    dataset_json = read_json(dataset.raw / "dataset.json")
    write_json(dataset.raw / "dataset.json", dataset_json | {"labels": dataset_json["labels"] | {"cyst": 3}})


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (flip_mask, "the raw labels of {} have changed"),
        (flip_image, "the raw files of {} have changed"),
        (add_case, "cases new were added"),
        (remove_case, "cases {} were removed"),
        (add_label, "labels in dataset.json changed"),
    ],
)
def test_plan_search_and_trainer_reject_changed_raw_data(dataset, edit, cause):
    plans_path, case = plan(1, set=TINY_RECIPE), dataset.list_training_cases()[3]
    edit(dataset, case)
    before = hash_directory(dataset.preprocessed)
    for command in (
        lambda: plan(1, set=TINY_RECIPE | {"lr": 0.1}, overwrite=True),
        lambda: open_search(overwrite=True),
        build_trainer(plans_path).run_training,
    ):
        with pytest.raises(UserError, match=f"{cause.format(case)}.*plan_and_preprocess -d 1 --clean"):
            command()
    assert hash_directory(dataset.preprocessed) == before


@pytest.mark.parametrize("is_backdated", [False, True])
def test_plan_checks_nnunet_preprocessing_by_recomputation(dataset, is_backdated):
    shutil.rmtree(dataset.preprocessed / "nnUNetPlans_2d" / SOURCES_DIRECTORY)
    for path in dataset.raw.glob("*Tr/*"):
        path.touch()
    plan(1, set=TINY_RECIPE)
    flip_image(dataset, case := dataset.list_training_cases()[3])
    if is_backdated:
        os.utime(dataset.raw / "imagesTr" / f"{case}_0000.nii.gz", (0, 0))
    with pytest.raises(UserError, match=f"the raw files of {case} have changed"):
        plan(1, set=TINY_RECIPE)


def test_recomputation_detects_mask_stale_in_one_configuration(dataset):
    shutil.rmtree(dataset.preprocessed / "nnUNetPlans_2d" / SOURCES_DIRECTORY)
    flip_mask(dataset, case := dataset.list_training_cases()[3])
    # As preprocessing another configuration does.
    shutil.copy(dataset.raw / "labelsTr" / f"{case}.nii.gz", dataset.reference_directory)
    with pytest.raises(UserError, match=f"the raw files of {case} have changed"):
        plan(1, set=TINY_RECIPE)


def test_plan_accepts_dataset_without_raw_training_scans(dataset):
    for name in ("imagesTr", "labelsTr"):
        shutil.rmtree(dataset.raw / name)
    assert plan(1, set=TINY_RECIPE).is_file()
    assert find_properties(dataset.preprocessed / "nnUNetPlans_2d", dataset.list_training_cases()[0])


def test_plan_rejects_splits_that_predate_a_case(dataset):
    path, case = dataset.preprocessed / "splits_final.json", dataset.list_training_cases()[0]
    write_json(
        path, [{side: [name for name in fold[side] if name != case] for side in fold} for fold in read_json(path)]
    )
    # Splits that are newer than the case leave it out on purpose.
    plan(1, set=TINY_RECIPE)
    (dataset.raw / "labelsTr" / f"{case}.nii.gz").touch()
    with pytest.raises(UserError, match=f"lacks {case}, .*--new-splits"):
        plan(1, set=TINY_RECIPE)


def test_search_does_not_resume_on_corrected_masks(dataset):
    open_search()
    flip_mask(dataset, case := dataset.list_training_cases()[3])
    shutil.copy(dataset.raw / "labelsTr" / f"{case}.nii.gz", dataset.reference_directory)
    shutil.rmtree(dataset.preprocessed / "nnUNetPlans_2d")
    with pytest.raises(UserError, match=r"another set of training masks.*--overwrite"):
        open_search()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [(lambda mask: (mask > 0).astype(np.uint8) * 255, "holds 255"), (lambda mask: mask[1:], "has the shape")],
)
def test_run_checks_test_masks_before_search(dataset, edit, cause):
    edit_voxels(path := min(dataset.raw.glob("labelsTs/*")), edit)
    with pytest.raises(UserError, match=f"{path.name} {cause}"):
        run(1, trials=2, set=TINY_RECIPE)
    assert not dataset.searches_directory.exists()


def test_run_rescores_corrected_test_masks(dataset, monkeypatch):
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)
    monkeypatch.setattr("nnunet_meta.workflows.run.write_page", lambda *_, **__: None)
    first = run(1, trials=2, set=TINY_RECIPE)
    predictions = dataset.get_search_directory("MetaPlans", "2d") / first.predictions["model"]
    for path in dataset.raw.glob("labelsTs/*"):
        shutil.copy(predictions / path.name, path)
    with pytest.raises(UserError, match="changed after they were scored"):
        report(1)
    assert first.model_dice < 0.9
    assert run(1, trials=2, set=TINY_RECIPE).model_dice == 1

    postprocessing_path = next(first.model_folder.glob(f"crossval_*/{POSTPROCESSING_FILE}"))
    validation = first.model_folder / "fold_0" / "validation"
    trainer = build_trainer(dataset.get_plans_path("MetaPlans"))
    trainer.initialize()
    trainer.perform_actual_validation()
    select_postprocessing(dataset, ModelDirectory(first.model_folder), [0])
    expected = read_json(validation / "summary.json")["foreground_mean"]
    assert read_json(postprocessing_path)["input_folder"]["foreground_mean"] == pytest.approx(expected, nan_ok=True)
