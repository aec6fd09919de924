from pathlib import Path

import pytest

from nnunet_meta.data.model_directory import (
    FoldDirectory,
    ModelDirectory,
    ModelName,
    is_model_file,
    list_model_directories,
    select_default_folds,
)


def create_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def test_model_name_round_trips_and_rejects_other_names():
    name = ModelName("nnUNetTrainer_5epochs", "MetaPlans-2", "3d_fullres")
    assert str(name) == "nnUNetTrainer_5epochs__MetaPlans-2__3d_fullres"
    assert ModelName.parse(str(name)) == name
    assert ModelName.parse("MetaPlans__2d") is None


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_predicates_distinguish_started_trained_and_validated_folds(tmp_path, suffix):
    model = ModelDirectory(tmp_path)
    fold = model.get_fold(0)
    states = []
    for name in ("debug.json", f"checkpoint_latest{suffix}", f"checkpoint_final{suffix}", "validation/summary.json"):
        create_file(tmp_path / "fold_0" / name)
        states.append(model.has_any_checkpoint() + fold.has_final_checkpoint() + fold.has_validation_summary())
    assert states == [0, 1, 2, 3]
    assert model.find_checkpoints() == {"0": tmp_path / f"fold_0/checkpoint_final{suffix}"}


def test_fold_indices_are_numeric_and_exclude_all(tmp_path):
    for name in ("fold_10/log", "fold_2/log", "fold_all/log", "fold_3.txt"):
        create_file(tmp_path / name)
    assert ModelDirectory(tmp_path).list_fold_indices() == [2, 10]
    assert [select_default_folds(folds) for folds in (["0", "all"], ["all"])] == [["0"], ["all"]]


def test_validation_directory_is_recognized_only_inside_a_model(tmp_path):
    validation = tmp_path / "fold_all/validation"
    assert FoldDirectory.from_validation_directory(validation) is None
    create_file(tmp_path / "plans.json")
    assert FoldDirectory.from_validation_directory(validation).fold == "all"
    assert FoldDirectory.from_validation_directory(validation.with_name("test")) is None


def test_list_model_directories_filters_by_name_parts(tmp_path):
    for name in ("A__P__2d", "B__P__3d", "B__Q__2d", "nnunet_meta_searches"):
        (tmp_path / name).mkdir()
    assert len(list_model_directories(tmp_path)) == 3
    assert list_model_directories(tmp_path, plans="P", configuration="2d") == [ModelDirectory(tmp_path / "A__P__2d")]


def test_is_model_file_excludes_files_of_the_user():
    assert is_model_file(Path("fold_0/validation/case.nii.gz"))
    assert not is_model_file(Path("test_predictions/case.nii.gz"))
