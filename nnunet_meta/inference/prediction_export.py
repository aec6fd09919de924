"""Writes predictions and their summary as nnU-Net does, in threads instead of its process pools."""

from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.evaluation.evaluate_predictions import compute_metrics, load_summary_json, save_summary_json
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.json_export import recursive_fix_for_json_export

from nnunet_meta.evaluation.dice import average_defined, compute_dice, get_scored_labels
from nnunet_meta.inference.segmentation import convert_logits, write_probabilities
from nnunet_meta.nnunet_compat import SUMMARY_FILE
from nnunet_meta.outputs.staging import stage_file
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.parallel import count_usable_cores

MAX_EXPORT_THREADS = 4


def export_predictions(
    predictor: nnUNetPredictor,
    predictions: Iterable[tuple[str, torch.Tensor, JsonDict]],
    references: Mapping[str, Path],
    directory: Path,
    *,
    save_probabilities: bool = False,
) -> JsonDict:
    """`predictions` yields each case's name, logits and properties. Returns the content of `summary.json`."""
    directory.mkdir(parents=True, exist_ok=True)
    labels = predictor.label_manager

    def export_case(name: str, logits: torch.Tensor, properties: JsonDict) -> JsonDict:
        mask, probabilities = convert_logits(predictor, logits, properties, save_probabilities)
        if save_probabilities:
            write_probabilities(probabilities, directory, name, properties)
        reader = predictor.plans_manager.image_reader_writer_class()
        reader.write_seg(mask, mask_path := str(directory / name) + predictor.dataset_json["file_ending"], properties)
        return compute_metrics(str(references[name]), mask_path, reader, get_scored_labels(labels), labels.ignore_label)

    thread_count = min(MAX_EXPORT_THREADS, count_usable_cores())
    cases: list[JsonDict] = []
    with ThreadPoolExecutor(thread_count) as pool:
        # To bound memory, at most one case is queued per thread.
        pending: deque[Future[JsonDict]] = deque()
        for name, logits, properties in predictions:
            pending.append(pool.submit(export_case, name, logits.cpu(), properties))
            if len(pending) > thread_count:
                cases.append(pending.popleft().result())
        cases += [future.result() for future in pending]

    summary = _summarize_cases(cases)
    with stage_file(directory / SUMMARY_FILE) as staged:
        save_summary_json(summary, str(staged))
    return summary


def _summarize_cases(cases: list[JsonDict]) -> JsonDict:
    means: dict[Any, JsonDict] = {
        label: {metric: np.nanmean([case["metrics"][label][metric] for case in cases]) for metric in metrics}
        for label, metrics in cases[0]["metrics"].items()
    }
    metrics = next(iter(means.values()))
    foreground = {metric: np.mean([mean[metric] for mean in means.values()]) for metric in metrics}
    for part in (*cases, means, foreground):
        recursive_fix_for_json_export(part)
    return {"metric_per_case": cases, "mean": means, "foreground_mean": foreground}


def read_case_dice(directory: Path, file_ending: str, true_negative_dice: float | None = None) -> dict[str, float]:
    """Each case's Dice, from the voxel counts in `summary.json`. NaN if it has only true negatives."""
    return {
        Path(case["prediction_file"]).name.removesuffix(file_ending): average_defined(
            compute_dice(counts["TP"], counts["n_ref"] + counts["n_pred"], true_negative_dice)
            for counts in case["metrics"].values()
        )
        for case in load_summary_json(str(directory / SUMMARY_FILE))["metric_per_case"]
    }
