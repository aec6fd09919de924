import csv
import json
import sys
import tracemalloc

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.nibabel_reader_writer import NibabelIOWithReorient
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO, SimpleITKIOWithReorient

from nnunet_meta import UserError
from nnunet_meta.commands.compare import compare
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.evaluation.formatting import format_evaluation
from nnunet_meta.evaluation.metrics import METRICS
from nnunet_meta.utils.filesystem import write_json
from tests.helpers.mask_files import (
    EMPTY,
    SHIFTED,
    TUMOR,
    make_blobs,
    make_box,
    write_masks,
)
from tests.helpers.paths import require_real_data
from tests.helpers.support import run_command


def test_evaluate_command_prints_json_without_dataset_or_torch(tmp_path):
    directories = (
        write_masks(tmp_path / "ref", {"a": TUMOR, "=1+1": TUMOR}),
        write_masks(tmp_path / "pred", {"a": SHIFTED, "=1+1": EMPTY}),
    )
    script = "import sys; from nnunet_meta.cli import main; main(sys.argv[1:]); "
    script += "assert not {'torch', 'nibabel'} & set(sys.modules)"
    result = json.loads(
        run_command(
            sys.executable, "-c", script, "evaluate", *directories, "--json", "--csv", tmp_path / "m.csv", env={}
        )
    )
    assert list(result["cases"]["a"]) == ["1"]
    assert (*result["cases"]["a"]["1"], "auc") == METRICS
    assert result["mean"]["1"]["dice"] == 0.25
    assert result["empty"]["1"] == {"both": 0, "prediction": 1, "reference": 0}
    rows = list(csv.DictReader((tmp_path / "m.csv").read_text().splitlines()))
    assert [(row["case"], row["dice"]) for row in rows] == [("'=1+1", "0.0"), ("a", "0.5")]
    assert "0.2500 (0.3536)" in format_evaluation(result)
    assert "by case; patients unknown" in format_evaluation(result)
    with pytest.raises(UserError, match="--overwrite"):
        evaluate(*directories, csv=tmp_path / "m.csv")


@pytest.mark.parametrize("kind", ["2d-regions-ignore", "3d-ignore"])
def test_evaluate_matches_nnunet_on_regions_and_ignore_label(copy_dataset, tmp_path, kind):
    dataset, rng = copy_dataset(kind), np.random.default_rng(0)
    references = sorted((dataset.raw / "labelsTs").iterdir())
    for path in references:
        shape = sitk.ReadImage(path).GetSize()[::-1]
        write_masks(
            tmp_path / "pred", {path.name: make_blobs(rng, shape, 0.5) + make_blobs(rng, shape, 0.3)}, suffix=""
        )
    labels = {name: value for name, value in dataset.read_dataset_json()["labels"].items() if value not in (0, 3)}
    regions = [tuple(value) if isinstance(value, list) else value for value in labels.values()]
    nnunet_result = compute_metrics(
        str(references[0]), str(tmp_path / "pred" / references[0].name), SimpleITKIO(), regions, 3
    )
    for options in ({}, {"dataset": 1}):
        result = evaluate(dataset.raw / "labelsTs", tmp_path / "pred", **options)
        assert len(result["patients"]) == 3
        first = next(iter(result["cases"].values()))
        assert list(first) == list(labels)
        for actual, expected in zip(first.values(), nnunet_result["metrics"].values(), strict=True):
            assert actual["dice"] == pytest.approx(expected["Dice"])
            assert actual["specificity"] == pytest.approx(expected["TN"] / (expected["TN"] + expected["FP"]))


def test_evaluate_scores_unconverted_decathlon_download():
    directory = require_real_data("hippocampus") / "labelsTr"
    result = evaluate(directory, directory, metrics=["dice", "hd"])
    assert result["mean"] == {label: {"dice": 1, "hd": 0} for label in ("1", "2")}


def test_auc_follows_regions_and_reorienting_reader(evaluate_files, tmp_path):
    mask = TUMOR + make_box((2, 3), (2, 4), (2, 5))
    evaluate_files({"a": mask}, {"a": mask})
    reoriented = NibabelIOWithReorient().read_seg(str(tmp_path / "ref" / "a.nii.gz"))[0][0]
    np.savez(tmp_path / "pred" / "a.npz", probabilities=np.stack([reoriented > 0, reoriented > 1]).astype(np.float32))
    with pytest.raises(UserError, match="do not match the labels"):
        evaluate_files({}, {})
    labels = {"background": 0, "whole": [1, 2], "core": 2}
    write_json(
        tmp_path / "pred" / "dataset.json", {"labels": labels, "overwrite_image_reader_writer": "NibabelIOWithReorient"}
    )
    assert evaluate_files({}, {}, metrics="auc")["mean"] == {"whole": {"auc": 1}, "core": {"auc": 1}}


@pytest.mark.parametrize(
    "direction", [(1, 0, 0, 0, 1, 0, 0, 0, 1), (0, 0, 1, 1, 0, 0, 0, 1, 0)], ids=["LPS", "permuted"]
)
def test_auc_reads_reorientation_from_plans_and_keeps_wmh_slice_plane(evaluate_files, tmp_path, direction):
    reference, prediction = make_box((1, 7), (1, 6), (2, 9)), make_box((3, 4), (1, 6), (2, 9))
    prediction[3, 1, 2] = 0
    geometry = {"Direction": direction, "Spacing": (1, 1, 3)}
    expected = evaluate_files({"a": reference}, {"a": prediction}, geometry, protocol="wmh")["mean"]["1"]
    reoriented = SimpleITKIOWithReorient().read_seg(str(tmp_path / "ref" / "a.nii.gz"))[0][0]
    np.savez(tmp_path / "pred" / "a.npz", probabilities=np.stack([1.0 - reoriented, reoriented]))
    write_json(tmp_path / "pred" / "plans.json", {"image_reader_writer": "SimpleITKIOWithReorient"})
    assert evaluate_files({}, {}, protocol="wmh")["mean"]["1"] == expected | {"auc": 1}

    other = write_masks(tmp_path / "other", {"a": prediction}, **geometry)
    np.savez(other / "a.npz", probabilities=np.stack([1.0 - reference, reference]))
    write_json(other / "plans.json", {"image_reader_writer": "SimpleITKIO"})
    (row,) = compare([other, tmp_path / "pred"], tmp_path / "ref", metrics="auc")["comparisons"]
    assert (row["model_mean"], row["baseline_mean"]) == (1, 1)


def test_evaluate_memory_does_not_grow_with_case_count(tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_meta.utils.parallel.MAX_THREAD_COUNT", 1)
    mask, peaks = make_box((10, 30), (10, 30), (10, 30), shape=(64, 64, 64)), []
    for count in (10, 60):
        directory = write_masks(tmp_path / str(count), dict.fromkeys(range(count), mask))
        tracemalloc.start()
        evaluate(directory, directory)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2 * mask.nbytes
