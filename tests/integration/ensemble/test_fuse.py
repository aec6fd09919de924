"""The results of `fuse learn` and `fuse apply`."""

import json
import tracemalloc
from statistics import fmean

import numpy as np
import pytest

from nnunet_meta.commands import fuse
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.ensemble import fitting
from nnunet_meta.ensemble.members import EnsembleMembers
from nnunet_meta.ensemble.prediction import write_masks
from nnunet_meta.ensemble.rule import EnsembleRule
from nnunet_meta.ensemble.sparse_scoring import SparseCase, VoxelSample
from nnunet_meta.io.npz import read_array
from nnunet_meta.samplers import SAMPLERS
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.nnunet_commands import read_image_signatures, run_nnunet_command
from tests.helpers.support import run_command
from tests.helpers.synthetic_members import LABELS, ONE_LABEL, REGIONS, SyntheticCohort, make_noisy_logits

VOLUME = (14, 16, 18)


def learn_ensemble(cohort, members, **options):
    options = {"trials": 30, "output": cohort.directory / "fusion.json", **options}
    return fuse.learn(members, reference=cohort.references, **options)


def compute_case_dice(cohort, directory):
    scored = evaluate(cohort.references, directory, metrics="dice")["cases"]
    by_case = (
        [scores["dice"] for scores in labels.values() if scores["dice"] is not None] for labels in scored.values()
    )
    return [fmean(scores or [np.nan]) for scores in by_case]


@pytest.mark.parametrize(
    ("dataset_json", "layout"),
    [
        (LABELS, {}),
        (REGIONS, {"shape": VOLUME}),
        (LABELS, {"shape": (1, 24, 20)}),
        (LABELS, {"suffix": ".png", "reader": "NaturalImage2DIO"}),
        (REGIONS, {"shape": VOLUME, "suffix": ".nrrd"}),
        (LABELS, {"shape": VOLUME, "reader": "NibabelIO"}),
        (LABELS, {"shape": VOLUME, "reader": "NibabelIOWithReorient"}),
        (REGIONS, {"shape": VOLUME, "reader": "SimpleITKIOWithReorient"}),
        (LABELS, {"shape": VOLUME, "suffix": ".tif", "reader": "Tiff3DIO"}),
    ],
)
def test_apply_with_equal_weights_matches_nnunet_ensemble(tmp_path, dataset_json, layout):
    cohort = SyntheticCohort(tmp_path, dataset_json, case_count=2, **layout)
    # Integer logits cause many ties, which only identical rounding breaks in the same way.
    members = [
        cohort.write_member(f"m{n}", lambda *arguments, n=n: make_noisy_logits(0.3, 1, n)(*arguments).round())
        for n in range(3)
    ]
    run_nnunet_command("nnUNetv2_ensemble", "-i", *members, "-o", tmp_path / "expected")
    fuse.apply(members, tmp_path / "actual")
    assert read_image_signatures(tmp_path / "actual", cohort.suffix) == read_image_signatures(
        tmp_path / "expected", cohort.suffix
    )


@pytest.mark.parametrize("dataset_json", [LABELS, REGIONS])
@pytest.mark.parametrize("shape", [(24, 20), VOLUME])
def test_sparse_dice_equals_the_dice_of_the_written_masks(tmp_path, dataset_json, shape):
    cohort, rng = SyntheticCohort(tmp_path, dataset_json, case_count=3, shape=shape), np.random.default_rng(0)
    members = EnsembleMembers.from_directories(
        [cohort.write_member(f"m{n}", make_noisy_logits(2.5, 2, n, smoothing=0.7)) for n in range(2)]
    )
    cases = [SparseCase.from_members(members, case, cohort.references / f"{case}.nii.gz") for case in cohort.cases]
    complete, sampled = (
        VoxelSample.concatenate([VoxelSample.from_case(case, max_voxels, 0) for case in cases])
        for max_voxels in (10**6, 1500)
    )
    for thresholds, size in (((0.1, 0.9), 0), ((0.9, 0.1), 4), ((0.3, 0.6), 16), ((0.5, 0.5), 10**6)):
        rule = EnsembleRule(tuple(rng.random(2).tolist()), thresholds, size)
        write_masks(members, rule, tmp_path / "out", overwrite=True)
        assert [case.compute_dice(rule, [size]).item() for case in cases] == pytest.approx(
            compute_case_dice(cohort, tmp_path / "out")
        )
        assert complete.compute_dice(rule) == pytest.approx([case.compute_dice(rule).item() for case in cases])
        assert sampled.compute_dice(rule) == pytest.approx(complete.compute_dice(rule), abs=0.1)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_learn_weights_the_better_member_higher(tmp_path, sampler):
    cohort = SyntheticCohort(tmp_path, ONE_LABEL, case_count=5)
    members = [
        cohort.write_member("poor", make_noisy_logits(0, 4, smoothing=2)),
        cohort.write_member("good", make_noisy_logits(0.6, 0.2)),
    ]
    result = learn_ensemble(cohort, members, sampler=sampler, trials=15)
    poor, good = result["members"]
    assert good["weight"] > poor["weight"]
    assert result["evidence"]["held_out"]["difference"] > 0.05


@pytest.mark.parametrize("dataset_json", [LABELS, REGIONS])
def test_learn_lowers_only_the_threshold_of_an_underconfident_label(tmp_path, dataset_json):
    shift = np.array([0.5, -1.5]).reshape(2, 1, 1, 1)
    known, new = (SyntheticCohort(tmp_path / name, dataset_json) for name in ("known", "new"))
    result = learn_ensemble(known, [known.write_member("model", make_noisy_logits(1, 0.2, shift=shift))], trials=60)
    first, core = result["thresholds"].values()
    assert core < 0.4 < first
    predictions = [new.write_member("model", make_noisy_logits(1, 0.2, seed=1, shift=shift))]
    fuse.apply(predictions, tmp_path / "equal")
    fuse.apply(predictions, tmp_path / "tuned", result["file"])
    assert fmean(compute_case_dice(new, tmp_path / "tuned")) > fmean(compute_case_dice(new, tmp_path / "equal")) + 0.2


def test_learn_removes_small_false_positives_by_physical_size(tmp_path):
    def add_false_positive(_, truth):
        truth[..., 0, 0, :3] = 1
        return 9 * truth

    cohort = SyntheticCohort(tmp_path, ONE_LABEL, shape=(16, 24, 20))
    members = [cohort.write_member("model", add_false_positive)]
    result = learn_ensemble(cohort, members)
    # Three voxels of 0.5 x 2 x 3 mm.
    assert result["smallest_lesion"] == 16
    fuse.apply(members, tmp_path / "out", result["file"])
    assert compute_case_dice(cohort, tmp_path / "out") == [1] * cohort.case_count


def test_learn_keeps_equal_weights_without_a_held_out_gain(tmp_path):
    cohort = SyntheticCohort(tmp_path, ONE_LABEL, case_count=50)
    members = [
        cohort.write_member("wrong-once", lambda index, truth: 9 * truth * (-1 if index < 10 else 1)),
        cohort.write_member("right", lambda index, truth: truth * (1 if index < 10 else 9)),
    ]
    by_case = learn_ensemble(cohort, members, output=tmp_path / "by_case.json")
    assert not by_case["evidence"]["keeps_equal_weights"]

    result = learn_ensemble(cohort, members, groups=r"case_(\d\d)")
    assert result["evidence"]["held_out"]["patients"] == 5
    assert result["evidence"]["held_out"]["difference"] == 0
    assert "equal weights are kept" in fuse.format_learning(result)
    fuse.apply(members, tmp_path / "kept", result["file"])
    fuse.apply(members, tmp_path / "equal")
    assert read_image_signatures(tmp_path / "kept") == read_image_signatures(tmp_path / "equal")


def test_fuse_memory_is_independent_of_the_case_count(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_SAMPLED_PROBABILITIES", 2**14)
    monkeypatch.setattr("nnunet_meta.utils.parallel.MAX_THREAD_COUNT", 1)
    peaks = []
    for count in (5, 5, 20):
        cohort = SyntheticCohort(tmp_path / str(len(peaks)), ONE_LABEL, case_count=count, shape=(24, 32, 32))
        members = [cohort.write_member(f"m{n}", make_noisy_logits(1, 1, n)) for n in range(2)]
        tracemalloc.start()
        fuse.apply(members, cohort.directory / "out", learn_ensemble(cohort, members, trials=2)["file"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4"])
def test_read_array_matches_numpy(tmp_path, save, dtype):
    array = np.random.default_rng(0).random((3, 4, 5)).astype(dtype)
    save(tmp_path / "a.npz", first=array, turned=array.T)
    assert np.array_equal(read_array(tmp_path / "a.npz", "first"), array)
    assert np.array_equal(read_array(tmp_path / "a.npz", "turned"), array.T)


def test_fuse_command_learns_reproducibly_and_applies(tmp_path):
    cohort = SyntheticCohort(tmp_path, REGIONS)
    members = [
        cohort.write_member("poor", make_noisy_logits(0, 4, smoothing=2)),
        cohort.write_member("good", make_noisy_logits(1, 0.2)),
    ]
    output_text = run_command(
        "nnunet-meta", "fuse", "learn", "-i", *members, "-r", cohort.references, "--trials", 30, cwd=tmp_path
    )
    assert "Held-out Dice (10 cases, by case; patients unknown)" in output_text
    stored = read_json(tmp_path / "fusion.json")
    assert (
        stored.items()
        <= json.loads(json.dumps(learn_ensemble(cohort, members, output=tmp_path / "again.json"))).items()
    )
    run_command("nnunet-meta", "fuse", "apply", "--fusion", "fusion.json", "-i", *members, "-o", "out", cwd=tmp_path)
    assert fmean(compute_case_dice(cohort, tmp_path / "out")) > stored["evidence"]["held_out"]["baseline_dice"] + 0.1
