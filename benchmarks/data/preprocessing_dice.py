"""The effect of each preprocessing step on the Dice of a small U-Net, on a dataset's test patients.

    python -m benchmarks data.preprocessing_dice -d 1 --steps 5000 --seeds 3 --device cuda --workers 12
    python -m benchmarks data.preprocessing_dice preprocessing=stock median=3 "median=5 gaussian=1" -d 2

Every variant trains on fold 0 with the same seeds. Predictions are scored on the scans' own grid, without mirroring.
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from statistics import fmean

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape

from benchmarks.common.harness import Harness, Row
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.source import read_scan
from nnunet_meta.evaluation.dice import compute_case_dice, compute_patient_means
from nnunet_meta.evaluation.significance import run_paired_test
from nnunet_meta.evaluation.tables import format_table
from nnunet_meta.holdout.prediction import get_reference_masks, iterate_network_inputs
from nnunet_meta.options import PlanOptions
from nnunet_meta.preprocessing.cohort import build_cohort
from nnunet_meta.preprocessing.planning import get_data_directory, load_base_plans, preprocess_sample
from nnunet_meta.recipe.length import set_step_count
from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.schema import Recipe, parse_assignments
from nnunet_meta.training.data.case_cache import CaseCache
from nnunet_meta.training.runner import open_trial_trainer
from nnunet_meta.training.trainer import RecipeTrainer

NETWORK = {"optimizer": "muon", "filters": 8, "max_filters": 64, "norm": "batch", "batch_size": 8}
BASELINE_VARIANT = "preprocessing=stock"
VARIANTS = [
    BASELINE_VARIANT,
    "brain_mask=auto",
    "zscore=2,95",
    "zscore=2,95 stretch=-3,5",
    "median=3",
    "gaussian=0.5",
    "scaling=case",
    "edge_filter=1",
    *(str(load_method(name).preprocessing) for name in ("cso-resnet-unet", "doghnn")),
    "image_size=256,256",
]

type Scores = dict[str, float]


def train_variant(variant: str, seeds: list[int], options: Namespace) -> Row:
    """Return each test patient's Dice, for each seed."""
    torch.set_num_threads(1)
    dataset = Dataset.find(options.dataset)
    base, cohort = load_base_plans(dataset, PlanOptions(), "2d")[0], build_cohort(dataset, PlanOptions())
    recipe = Recipe(**NETWORK).apply_changes(parse_assignments([*options.set, *variant.split()]))
    cases, device, runs = cohort.folds[0].train, torch.device(options.device), []
    with preprocess_sample(dataset, base, cases, base.resolve_recipe(recipe)):
        case_cache = CaseCache(get_data_directory(dataset, base))
        for seed in seeds:
            configuration = base.resolve_recipe(recipe.apply_changes({"seed": seed}))
            configuration = set_step_count(configuration, options.steps, Recipe())
            with open_trial_trainer("nnUNetTrainerMeta", base, configuration, case_cache, cases, device) as trainer:
                trainer.train_epochs()
                runs.append(compute_patient_means(score_test_cases(dataset, trainer), cohort.patients))
    return {"dice": runs}


def score_test_cases(dataset: Dataset, trainer: RecipeTrainer) -> Scores:
    trainer.set_deep_supervision_enabled(False)
    predictor, labels = trainer.create_predictor(trainer.unwrapped_network, use_mirroring=False), trainer.label_manager
    references, scores = get_reference_masks(dataset, dataset.list_test_cases()), {}
    for case, image, properties in iterate_network_inputs(dataset, predictor, list(references)):
        logits = predictor.predict_sliding_window_return_logits(image).float().cpu()
        mask = convert_predicted_logits_to_segmentation_with_correct_shape(
            logits, trainer.plans_manager, trainer.configuration_manager, labels, properties, num_threads_torch=1
        )
        scores[case] = compute_case_dice(read_scan(references[case]).voxels.reshape(mask.shape), mask, labels)
    return scores


def format_summary(runs: dict[str, list[Scores]]) -> str:
    """The interval is over patients, each averaged over the seeds. Each seed's mean shows the seed variance."""
    means = {
        variant: {patient: fmean(run[patient] for run in seed_runs) for patient in seed_runs[0]}
        for variant, seed_runs in runs.items()
    }
    rows = [["steps", "Dice", "each seed", "difference", "95% interval"]]
    for variant in runs:
        test = run_paired_test(means[variant], next(iter(means.values())))
        by_seed = " ".join(f"{100 * fmean(run.values()):.1f}" for run in runs[variant])
        interval = " to ".join(f"{100 * bound:+.1f}" for bound in test.interval or ())
        dice = fmean(means[variant].values())
        rows.append([variant, f"{100 * dice:.1f}", by_seed, f"{100 * test.difference:+.1f}", interval])
    return format_table(rows)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("variants", nargs="*", default=VARIANTS, help="the first is the baseline")
    parser.add_argument("-d", dest="dataset", default="1")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--set", nargs="+", default=[], help="recipe overrides for all variants")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    load_base_plans(Dataset.find(options.dataset), PlanOptions(), "2d")
    runs = {variant: [] for variant in options.variants}
    # A job preprocesses once for all its seeds, so the seeds are split only among workers that would be idle.
    seed_groups = np.array_split(range(options.seeds), np.clip(options.workers // len(runs), 1, options.seeds))
    key = {name: getattr(options, name) for name in ("dataset", "steps", "set", "device")}
    jobs = [
        (key | {"variant": variant, "seeds": seeds}, partial(train_variant, variant, seeds.tolist(), options))
        for variant in runs
        for seeds in seed_groups
    ]
    for row in harness.measure_in_processes(jobs, options.workers):
        runs[row["variant"]] += row["dice"]
    print(format_summary(runs))
