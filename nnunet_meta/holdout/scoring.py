"""The scores and the verdict of a report, from the voxel counts in each prediction directory's `summary.json`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunetv2.evaluation.evaluate_predictions import load_summary_json

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.data.patients import Patients
from nnunet_meta.evaluation.dice import average_patients, compute_patient_means
from nnunet_meta.evaluation.labels import LabelSchema
from nnunet_meta.evaluation.significance import (
    average_runs,
    compare_repeated_dice,
    describe_unconverged,
    read_schedule,
    run_repeated_test,
)
from nnunet_meta.holdout.result import HoldoutScores, Role
from nnunet_meta.inference.prediction_export import read_case_dice
from nnunet_meta.nnunet_compat import SUMMARY_FILE, read_checkpoint
from nnunet_meta.utils.filesystem import JsonDict


def count_trained_steps(model_directory: Path, folds: Sequence[int | str] = (0,)) -> int:
    """Return the minimum over `folds`, after early stopping and time limits."""
    checkpoints, step_counts = ModelDirectory(model_directory).find_checkpoints(), []
    for path in (checkpoints[str(fold)] for fold in folds):
        checkpoint = read_checkpoint(path, "current_epoch", "logging")
        skipped_steps = sum(checkpoint["logging"].get("skipped_steps", ()))
        step_counts.append(checkpoint["current_epoch"] * read_schedule(path.parent)[1] - int(skipped_steps))
    return min(step_counts)


def score_holdout(
    dataset: Dataset, predictions: Sequence[Mapping[Role, Path]], patients: Patients | None, baseline_steps: int | None
) -> HoldoutScores:
    """Pool `predictions`, which has one entry per fold and seed. `baseline_steps` is None without a baseline."""
    dataset_json = dataset.read_dataset_json()
    roles: list[Role] = ["model"] if baseline_steps is None else ["model", "baseline"]
    directories = {role: [entry[role] for entry in predictions if role in entry] for role in roles}
    runs = {role: _read_runs(paths, dataset_json["file_ending"]) for role, paths in directories.items()}
    comparison = None
    if baseline_steps is not None:
        comparison = compare_repeated_dice(runs["model"], runs["baseline"], patients)
        comparison = comparison.withhold_verdict(describe_unconverged(baseline_steps))

    names = {values: name for name, values in LabelSchema.from_dataset_json(dataset_json, dataset.name).regions.items()}
    counts = {role: _read_voxel_counts(paths, names) for role, paths in directories.items()}
    reference_labels = {label for label, voxels in counts["model"] if voxels["n_ref"]}
    means = {role: [compute_patient_means(run, patients) for run in runs[role]] for role in roles}
    # A mean's interval is that of its differences from zero.
    interval = run_repeated_test(means["model"], [dict.fromkeys(run, 0) for run in means["model"]]).interval
    return HoldoutScores(
        model_dice=average_runs(means["model"]),
        dice_by_seed={role: list(map(average_patients, means[role])) for role in roles},
        model_interval=interval and (max(0, interval[0]), min(1, interval[1])),
        comparison=comparison,
        baseline_steps=baseline_steps,
        true_negatives={
            role: sum(not voxels["n_ref"] + voxels["n_pred"] for _, voxels in rows) for role, rows in counts.items()
        },
        never_predicted={
            role: sorted(reference_labels - {label for label, voxels in rows if voxels["n_pred"]})
            for role, rows in counts.items()
        },
        not_in_references=sorted(set(names.values()) - reference_labels),
    )


def _read_runs(directories: Sequence[Path], file_ending: str) -> list[dict[str, float]]:
    """Return each seed's Dice by case. A case that recurs starts the next seed."""
    runs: list[dict[str, float]] = [{}]
    for directory in directories:
        scores = read_case_dice(directory, file_ending)
        if not runs[-1].keys().isdisjoint(scores):
            runs.append({})
        runs[-1] |= scores
    return runs


def read_reference_sizes(directory: Path) -> dict[str, list[int]]:
    """Return the voxel count of each reference label, by the file name of the prediction."""
    return {
        Path(case["prediction_file"]).name: sorted(voxels["n_ref"] for voxels in case["metrics"].values())
        for case in load_summary_json(str(directory / SUMMARY_FILE))["metric_per_case"]
    }


def _read_voxel_counts(directories: Sequence[Path], names: Mapping[tuple[int, ...], str]) -> list[tuple[str, JsonDict]]:
    """Return one row per case and label. A key of the summary is a label's value, or a region's tuple of values."""
    return [
        (names.get((key,) if isinstance(key, int) else tuple(sorted(set(key))), str(key)), voxels)
        for directory in directories
        for case in load_summary_json(str(directory / SUMMARY_FILE))["metric_per_case"]
        for key, voxels in case["metrics"].items()
    ]
