"""`predict` and `fuse` notice changed weights, images and predictions, and refuse non-finite voxels."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_meta import UserError
from nnunet_meta.commands import fuse
from nnunet_meta.commands.predict import SomeCasesFailed, predict
from nnunet_meta.commands.run import run
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.ensemble.provenance import MemberProvenance
from nnunet_meta.evaluation.discovery import PredictionSet
from nnunet_meta.inference.case_summary import TABLE_FILE
from nnunet_meta.inference.model import Model
from nnunet_meta.inference.provenance import ARGUMENTS_FILE, SETTINGS_KEY
from nnunet_meta.outputs.manifest import MANIFEST_PATTERN
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.support import hash_directory
from tests.helpers.synthetic_members import ONE_LABEL, SyntheticCohort, make_noisy_logits
from tests.helpers.synthetic_models import write_model, write_scans

CASES = ["case000", "case001", "case002"]


@pytest.fixture(scope="module")
def two_fold_model(tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp("results"), (32, 32), 1, {"filters": 4, "max_filters": 8}, steps=0, folds=2
    )


@pytest.fixture(autouse=True)
def workspace(two_fold_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(two_fold_model, "model")
    write_scans(Path("images"), len(CASES), (32, 32), 1)


def run_predict(output="out", images="images", **options):
    return predict(images, output, model="model", folds=[0], mirroring=False, **options)


def retrain_model():
    shutil.copytree("model/fold_1", "model/fold_0", dirs_exist_ok=True)


def test_continue_rejects_retrained_weights():
    run_predict()
    assert run_predict(continue_prediction=True)["kept"] == CASES
    retrain_model()
    before = hash_directory(Path("out"))
    with pytest.raises(UserError, match=r"other weights.*--overwrite"):
        run_predict(continue_prediction=True)
    assert hash_directory(Path("out")) == before


def test_continue_repeats_the_case_whose_image_changed():
    run_predict(save_probabilities=True)
    shutil.copy("images/case000_0000.nii.gz", "images/case001_0000.nii.gz")
    Path("images/case002_0000.nii.gz").touch()
    assert run_predict(continue_prediction=True)["predicted"] == ["case001"]
    assert Path("out/case001.nii.gz").read_bytes() == Path("out/case000.nii.gz").read_bytes()
    assert not Path("out/case001.npz").exists()


def test_masks_that_a_partial_overwrite_left_are_repeated_and_never_fused():
    run_predict(save_probabilities=True)
    retrain_model()
    run_predict(save_probabilities=True, overwrite=True, num_parts=2)
    with pytest.raises(UserError, match=r"mixes models: case001\.nii\.gz"):
        fuse.apply(["out"], "fused")
    assert run_predict(save_probabilities=True, continue_prediction=True)["predicted"] == ["case001"]
    assert fuse.apply(["out"], "fused")["cases"] == CASES


def test_directory_of_version_010_is_replaced_in_parts_and_not_continued():
    run_predict()
    next(Path("out").glob(MANIFEST_PATTERN)).unlink()
    Path("out", TABLE_FILE).unlink()
    arguments = read_json(path := Path("out", ARGUMENTS_FILE))
    settings = {key: arguments[SETTINGS_KEY][key] for key in ("model", "folds", "checkpoint", "step_size", "mirroring")}
    write_json(path, arguments | {SETTINGS_KEY: {"format": 1, **settings}})
    with pytest.raises(UserError, match=r"0\.1\.0.*--overwrite"):
        run_predict(continue_prediction=True)
    results = [run_predict(overwrite=True, num_parts=2, part_id=part_id) for part_id in (0, 1)]
    assert [result["predicted"] for result in results] == [["case000", "case002"], ["case001"]]


def test_fusion_notices_retrained_weights_in_the_model_and_in_its_predictions():
    run_predict("old", save_probabilities=True)
    old = PredictionSet.from_directory("old")
    from_predictions = MemberProvenance.from_predictions(old)
    from_model = from_predictions.model_copy(update={"directory": Path("model").resolve()})
    assert from_model.find_change(old) is None
    retrain_model()
    assert "fold_0/checkpoint_final have changed" in from_model.find_change(old)
    run_predict("new", save_probabilities=True)
    assert "other weights in fold_0" in from_predictions.find_change(PredictionSet.from_directory("new"))


def test_fusion_notices_changed_predictions_and_works_without_them(tmp_path):
    cohort = SyntheticCohort(tmp_path, ONE_LABEL, case_count=5)
    members = [cohort.write_member(name, make_noisy_logits(1, 1, seed)) for seed, name in enumerate(("one", "two"))]
    fuse.learn(members, reference=cohort.references, trials=2)
    copies = [shutil.copytree(member, f"{member.name}-copy") for member in members]
    cohort.write_member("two", make_noisy_logits(1, 1, seed=2))
    with pytest.raises(UserError, match=r"predictions in .*two have changed.*fuse learn"):
        fuse.apply(copies, "out", "fusion.json")

    fusion = read_json(Path("fusion.json"))
    for member in fusion["members"]:
        del member["provenance"]
    write_json(Path("format-1.json"), fusion | {"format": 1})
    assert fuse.apply(copies, "from-format-1", "format-1.json")["cases"] == cohort.cases
    shutil.rmtree(members[1])
    assert fuse.apply(copies, "out", "fusion.json")["cases"] == cohort.cases


def create_voxels(value):
    voxels = np.random.default_rng(0).random((32, 32), np.float32)
    voxels[-1, -1] = value
    return voxels


def test_predict_fails_the_case_with_a_nan_that_simpleitk_reads_as_zero():
    nibabel.save(nibabel.Nifti1Image(create_voxels(np.nan).astype(">f8"), np.eye(4)), "images/case001_0000.nii.gz")
    with pytest.raises(SomeCasesFailed, match=r"case001_0000\.nii\.gz contains NaN") as raised:
        run_predict()
    assert raised.value.predicted == ["case000", "case002"]


def test_run_rejects_a_test_image_with_nan_before_the_search():
    dataset = write_dataset(generate_phantoms(15, 1, (32, 32)), 1)
    image = dataset.list_test_images(case := dataset.list_test_cases()[0])[0]
    sitk.WriteImage(sitk.GetImageFromArray(create_voxels(np.nan)), image)
    with pytest.raises(UserError, match=f"{case}_0000.nii.gz contains NaN"):
        run(1, dry_run=True)


def test_model_rejects_an_infinite_voxel_that_ct_normalization_would_clip():
    plans = read_json(path := Path("model/plans.json"))
    plans["configurations"]["2d"]["normalization_schemes"] = ["CTNormalization"]
    intensities = {"mean": 0.5, "std": 0.3, "percentile_00_5": 0, "percentile_99_5": 1}
    write_json(path, plans | {"foreground_intensity_properties_per_channel": {"0": intensities}})
    model, voxels = Model("model", [0]), create_voxels(np.inf)
    for arguments in ((voxels, (1, 1)), (sitk.GetImageFromArray(voxels),)):
        for method in (model.predict, model.probabilities):
            with pytest.raises(UserError, match="image contains NaN or infinite"):
                method(*arguments)
