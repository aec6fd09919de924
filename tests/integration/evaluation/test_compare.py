import csv
import json
import sys

import pytest

from nnunet_meta import UserError
from nnunet_meta.cli import main
from nnunet_meta.commands.compare import compare
from nnunet_meta.evaluation.formatting import format_comparison
from nnunet_meta.utils.filesystem import write_json
from tests.helpers.mask_files import CASES, make_stripe, write_masks
from tests.helpers.support import run_command


def test_compare_per_label_skips_label_absent_from_all_masks(masks):
    result = compare([masks["poor"], masks["good"]], masks["ref"], labels=["1", "2"], per_label=True)
    assert [row["label"] for row in result["comparisons"]] == ["1"]
    assert (result["not_in_references"], result["true_negatives"][str(masks["good"])]) == (["2"], {"1": 0, "2": 16})


def test_compare_prefers_shorter_distance_and_corrects_verdicts(masks):
    directories = [masks[name] for name in ("poor", "fair", "good")]
    rows = compare(directories, masks["ref"], metrics=["hd", "dice"], all_pairs=True, per_label=True)["comparisons"]
    assert len(rows) == 6
    assert (rows[2]["metric"], rows[2]["label"], rows[2]["verdict"]) == ("hd", "1", "better")
    assert rows[2]["difference"] < 0

    def write_gains(name, gains):
        return write_masks(
            masks["ref"].parent / name, {case: make_stripe(20 + gain) for case, gain in zip(CASES, gains, strict=True)}
        )

    base, slight, noise = (
        write_gains("base", [0] * 16),
        write_gains("slight", [9, -3, 6, 0] * 4),
        write_gains("noise", [1, -1] * 8),
    )
    assert compare([base, slight], masks["ref"], metrics="recall")["comparisons"][0]["verdict"] == "better"
    among_many = compare([base, slight, noise], masks["ref"], metrics=["recall", "precision"])["comparisons"][0]
    assert (among_many["interval"][0] > 0, among_many["verdict"]) == (True, "inconclusive")


def test_compare_rejects_different_case_sets(masks):
    (masks["good"] / "p3_1.nii.gz").unlink()
    with pytest.raises(UserError, match=r"differ: .*good lacks p3_1"):
        compare([masks["poor"], masks["good"]], masks["ref"])
    (masks["fair"] / "p3_1.nii.gz").unlink()
    with pytest.raises(UserError, match="no prediction for p3_1"):
        compare([masks["fair"], masks["good"]], masks["ref"])
    with pytest.raises(UserError, match="two or more"):
        compare([masks["poor"]], masks["ref"])
    with pytest.raises(UserError, match="--reference"):
        compare([masks["good"], masks["fair"]])


def test_compare_interval_covers_seeds_of_each_side(masks, tmp_path, capsys):
    runs = [
        str(write_masks(tmp_path / f"length{length}", dict.fromkeys(CASES, make_stripe(length))))
        for length in (10, 20, 15, 25)
    ]
    assert compare([runs[0], runs[2]], masks["ref"])["comparisons"][0]["verdict"] == "better"
    main(["compare", *runs[:2], "--vs", *runs[2:], "-r", str(masks["ref"]), "--metrics", "recall", "--json"])
    result = json.loads(capsys.readouterr().out)
    [row] = result["comparisons"]
    assert (row["baseline_mean"], row["model_mean"]) == pytest.approx((15 / 40, 20 / 40))
    assert (row["verdict"], result["runs"]) == ("inconclusive", {runs[0]: runs[:2], runs[2]: runs[2:]})
    assert "both patients and seeds" in format_comparison(result)
    for versus in ([[runs[2], f"{runs[2]}/."]], [[]], runs[2:]):
        with pytest.raises(UserError, match=r"each once|versus="):
            compare(runs[:2], masks["ref"], versus=versus)


def write_nnunet_model(directory, folds, length):
    write_json(directory / "plans.json", {"dataset_name": "Dataset007_Stripes", "configurations": {"2d": {}}})
    write_json(directory / "dataset.json", {"labels": {"background": 0, "stripe": 1}, "file_ending": ".nii.gz"})
    for fold in folds:
        cases = CASES[8 * fold : 8 * fold + 8]
        validation = write_masks(directory / f"fold_{fold}" / "validation", dict.fromkeys(cases, make_stripe(length)))
        listed = [{"prediction_file": f"/elsewhere/{case}.nii.gz"} for case in cases]
        write_json(validation / "summary.json", {"metric_per_case": listed})
    return directory


def test_compare_scores_model_directories_on_validation_cases(nnunet_root):
    write_masks(
        nnunet_root / "nnUNet_preprocessed/Dataset007_Stripes/gt_segmentations", dict.fromkeys(CASES, make_stripe(40))
    )
    models = [write_nnunet_model(nnunet_root / "one", [0, 1], 20), write_nnunet_model(nnunet_root / "other", [0], 30)]
    with pytest.raises(UserError, match="same folds with -f"):
        compare(models)
    result = compare(models, folds=[0])
    assert (result["cases"], result["searched_cases"]) == (CASES[:8], [])
    assert result["comparisons"][0]["difference"] == pytest.approx(6 / 7 - 2 / 3)
    assert result["comparisons"][0]["verdict"] == "better"
    write_json(models[0] / "fold_0" / "debug.json", {"num_epochs": "8", "num_iterations_per_epoch": "8"})
    result = compare(models, folds=[0])
    assert result["comparisons"][0]["verdict"] == "none"
    assert "64 steps, 0.0256% of nnU-Net's 250,000" in format_comparison(result)
    for model in models:
        (model / "fold_0/validation/p0_0.nii.gz").unlink()
    with pytest.raises(UserError, match="lacks p0_0"):
        compare(models, folds=[0])


def test_compare_command_pairs_by_patient_and_corrects_without_torch(masks, tmp_path):
    script = "import sys; from nnunet_meta.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    directories, options = (
        [masks[name] for name in ("poor", "fair", "good")],
        ("--groups", r"p\d", "--csv", tmp_path / "c.csv"),
    )
    result = json.loads(
        run_command(sys.executable, "-c", script, "compare", *directories, "-r", masks["ref"], *options, "--json")
    )
    fair, good = result["comparisons"]
    assert (good["patients"], good["verdict"], good["baseline"]) == (8, "better", str(masks["poor"]))
    assert good["difference"] == pytest.approx(good["model_mean"] - good["baseline_mean"])
    assert (good["t_test_p_holm"], fair["t_test_p_holm"]) == pytest.approx((2 * good["t_test_p"], fair["t_test_p"]))
    rows = list(csv.DictReader((tmp_path / "c.csv").read_text().splitlines()))
    assert [float(rows[1][f"interval_{end}"]) for end in ("low", "high")] == good["interval"]
    for part in ("16 cases of 8 patients", "3 vs 1", "Holm's correction for 2"):
        assert part in format_comparison(result)
