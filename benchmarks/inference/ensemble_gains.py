"""The Dice gained by `fuse` and by weight tuning after training.

Trains three small models on fold 0 of a dataset, and scores its test patients, on whom nothing is fitted.

    nnunet-meta convert fbts DATA/fbts-128 -d 1
    python -m benchmarks inference.ensemble_gains -d 1 --device cpu --steps 800
"""

import json
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from nnunetv2.run.run_training import maybe_load_checkpoint

from benchmarks.common.harness import Harness, Row
from nnunet_meta.commands import fuse
from nnunet_meta.commands.evaluate import evaluate
from nnunet_meta.commands.plan import plan
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import FoldDirectory
from nnunet_meta.data.patients import read_patients
from nnunet_meta.evaluation.dice import average_by_patient
from nnunet_meta.evaluation.significance import compare_dice
from nnunet_meta.holdout.prediction import get_reference_masks, iterate_network_inputs, load_predictor
from nnunet_meta.inference.prediction_export import export_predictions, read_case_dice
from nnunet_meta.recipe.method import load_method
from nnunet_meta.training.callbacks.weight_tuning import TUNING_FILE, WeightTuning
from nnunet_meta.utils.environment import suppress_stdout
from nnunet_meta.utils.filesystem import JsonDict, read_json, write_json
from nnunet_meta.utils.logging import logger
from nnunet_meta.utils.plugins import load_plugin

EPOCH_COUNT = 10
SHARED_OVERRIDES = "norm=batch filters=8 max_filters=64 batch_size=4 val_iterations_per_epoch=1"
# The method, its overrides, and its fraction of the steps. A step of the hybrid takes about twice as long.
MODELS = {
    "Plain": ("auto", "optimizer=muon", 1),
    "Hybrid": ("doghnn", "lr=0.003 encoder=resnet18 pretrained=none preprocessing=stock", 0.5),
    "Fuzzy": ("ftra-unet", "optimizer=muon", 1),
}


def predict_test_cases(
    dataset: Dataset, model: Path, name: str, device: str, weights: JsonDict | None = None
) -> dict[str, float]:
    """Write to the subdirectory `name` of `model`, unless that is complete. Return each case's Dice."""
    directory = model / name
    if not (directory / "dataset.json").is_file():
        predictor, cases = load_predictor(model, [0], device), dataset.list_test_cases()
        if weights:
            predictor.network.load_state_dict(weights)
        logits = (
            (case, predictor.predict_sliding_window_return_logits(image), properties)
            for case, image, properties in iterate_network_inputs(dataset, predictor, cases)
        )
        export_predictions(predictor, logits, get_reference_masks(dataset, cases), directory, save_probabilities=True)
        for file_name in ("plans.json", "dataset.json"):
            write_json(directory / file_name, read_json(model / file_name))
    return read_case_dice(directory, dataset.read_dataset_json()["file_ending"])


def measure_model(name: str, options: Namespace) -> Row:
    """Train or resume the model. A tuned model is also scored with its untuned weights."""
    torch.set_num_threads(1)
    dataset = Dataset.find(options.dataset)
    with suppress_stdout():
        trainer = load_plugin("trainer", load_method(MODELS[name][0]).trainer)(
            read_json(dataset.get_plans_path(name)), "2d", 0, dataset.read_dataset_json(), torch.device(options.device)
        )
        model, fold = Path(trainer.output_folder_base), FoldDirectory(Path(trainer.output_folder))
        maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
        if not fold.has_validation_summary():
            trainer.run_training()
            trainer.perform_actual_validation(save_probabilities=True)
        dice = predict_test_cases(dataset, model, "tests", options.device)
        row = {"directory": model, "test_dice": average_by_patient(dice, read_patients(dataset))}
        tuning = next((callback for callback in trainer.callbacks if isinstance(callback, WeightTuning)), None)
        if not tuning:
            return row
        record = read_json(fold.path / TUNING_FILE)
        row |= {"trials": len(record["dice"]), "cases": len(record["cases"])}
        row["dice_on_tuning_cases"] = record["dice"][0], max(record["dice"])
        row |= {"check": record["check"], "is_kept": record["is_kept"]}
        if record["is_kept"]:
            for key, offset in tuning.create_offsets(trainer).items():
                offset.set_offset(-record["offsets"][key])
            weights = trainer.unwrapped_network.state_dict()
            untuned_dice = predict_test_cases(dataset, model, "untuned", options.device, weights)
            row["tuning_gain"] = compute_gain(dice, untuned_dice, dataset)
    return row


def compute_gain(dice: dict[str, float], baseline_dice: dict[str, float], dataset: Dataset) -> JsonDict:
    fields = {"patients", "model_dice", "baseline_dice", "difference", "interval"}
    return compare_dice(dice, baseline_dice, read_patients(dataset)).model_dump(include=fields)


def score_ensemble(dataset: Dataset, models: list[Path], fusion: Path | None) -> dict[str, float]:
    directory = dataset.results / "fused"
    fuse.apply([model / "tests" for model in models], directory, fusion, overwrite=True)
    cases = evaluate(dataset.raw / "labelsTs", directory, metrics="dice")["cases"]
    return {case: fmean(scores["dice"] for scores in labels.values()) for case, labels in cases.items()}


def measure_ensemble(dataset: Dataset, models: list[Path]) -> Row:
    fusion = dataset.results / "fusion.json"
    learning = fuse.learn(models, output=fusion, overwrite=True)
    learned, unweighted = (score_ensemble(dataset, models, path) for path in (fusion, None))
    return {"learning": learning, "fusion_gain": compute_gain(learned, unweighted, dataset)}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-d", dest="dataset", default="1")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=800, help="per training")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1, help="concurrent trainings")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))


def run_benchmark(options: Namespace, harness: Harness) -> None:
    logger.setLevel("WARNING")
    dataset = Dataset.find(options.dataset)
    for name in options.models:
        method, overrides, fraction = MODELS[name]
        length = f"epochs={EPOCH_COUNT} iterations_per_epoch={round(fraction * options.steps / EPOCH_COUNT)}"
        overrides = f"{SHARED_OVERRIDES} {overrides} {length} seed={options.seed}".split()
        plan(dataset.name, "2d", name=name, method=method, set=overrides, overwrite=True)
    key = {name: getattr(options, name) for name in ("dataset", "device", "steps", "seed")}
    jobs = [(key | {"model": name}, partial(measure_model, name, options)) for name in options.models]
    rows = harness.measure_in_processes(jobs, options.workers)
    print(*map(json.dumps, rows), sep="\n", flush=True)
    models = [Path(row["directory"]) for row in rows]
    print(json.dumps(harness.measure(key | {"models": options.models}, partial(measure_ensemble, dataset, models))))
