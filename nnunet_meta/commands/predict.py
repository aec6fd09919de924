"""`nnunet-meta predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from nnunet_meta.exceptions import UserError, build_unknown_name_error, format_truncated_list
from nnunet_meta.inference.input_directory import list_input_cases
from nnunet_meta.inference.model_files import DEFAULT_STEP_SIZE, ModelFiles, find_model_directory
from nnunet_meta.inference.output_directory import NATIVE_FORMAT, OUTPUT_FORMATS, OutputDirectory
from nnunet_meta.io.errors import require_highdicom
from nnunet_meta.nnunet_compat import FINAL_CHECKPOINT, FINGERPRINT_FILE
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.interpreter import accelerate_torch_import
from nnunet_meta.utils.logging import logger

__all__ = ["SomeCasesFailed", "predict"]

# nnU-Net's default process count. On a CPU, a second thread would only compete with the network.
DEFAULT_GPU_THREAD_COUNT = 3


class PredictionResult(TypedDict):
    output: str
    predicted: list[str]
    kept: list[str]
    table: str
    flagged: dict[str, list[str]]


class SomeCasesFailed(UserError):
    """Some cases had invalid inputs. All others were predicted.

    Args:
        predicted: The names of the predicted cases.
        failed: The cause of each failure, by case name.
    """

    def __init__(self, predicted: list[str], failed: dict[str, str]) -> None:
        lines = [f"  {case}: {cause}" for case, cause in sorted(failed.items())]
        header = f"Predicted {len(predicted)} of {len(predicted) + len(failed)} cases. These failed:"
        super().__init__("\n".join([header, *lines, "Fix them, and run the command with --continue_prediction."]))
        self.predicted, self.failed = predicted, failed


def predict(
    images: Path | str,
    output: Path | str,
    *,
    series: Sequence[str] | str = (),
    format: str = NATIVE_FORMAT,
    model: Path | str | None = None,
    dataset: int | str | None = None,
    configuration: str | None = None,
    trainer: str | None = None,
    plans: str | None = None,
    folds: Sequence[int | str] | None = None,
    checkpoint: str = FINAL_CHECKPOINT,
    device: str | None = None,
    step_size: float = DEFAULT_STEP_SIZE,
    mirroring: bool = True,
    on_device: bool = True,
    training_orientation: str | None = None,
    save_probabilities: bool = False,
    save_uncertainty: bool = False,
    previous_stage: Path | str | None = None,
    continue_prediction: bool = False,
    overwrite: bool = False,
    num_parts: int = 1,
    part_id: int = 0,
    readers: int | None = None,
    writers: int | None = None,
    progress_bar: bool = True,
    verbose: bool = False,
) -> PredictionResult:
    """Segment images, and write the same files as `nnUNetv2_predict`, or DICOM objects.

    `prediction_summary.csv` in `output` has each case's confidence and volumes, and flags a scan that is far from the
    training data.

    Args:
        images: An image file, a DICOM study, or a directory of either, such as files named like `CASE_0000.nii.gz`.
        output: The directory for the masks.
        series: For a study with several series, the description or modality of each channel's series.
        format: `native` for the model's file ending, or for DICOM input `dicom-seg` or `rtstruct`.
        model: A model directory, in place of `dataset`, `configuration`, `trainer` and `plans`.
        dataset: The dataset's ID or name.
        configuration: The model's configuration, if several have a model.
        trainer: The model's trainer. None selects `nnUNetTrainer`, or the only one with a model.
        plans: The model's plans. None selects `nnUNetPlans`, or the only ones with a model.
        folds: The folds whose logits are averaged. None selects those that have `checkpoint`.
        checkpoint: The checkpoint's file name in each fold, with or without its suffix.
        device: `cpu`, `cuda` or `mps`. None selects the fastest available.
        step_size: The sliding window's stride as a fraction of the patch size, in (0, 1].
        mirroring: Whether to average over flipped inputs.
        on_device: Whether to accumulate tiles in GPU memory where they fit.
        training_orientation: A code such as `LPS`, for a reader that does not reorient. None detects it.
        save_probabilities: Whether to also write the `.npz` files that an ensemble reads.
        save_uncertainty: Whether to also write each voxel's uncertainty, to `uncertainty/` in `output`.
        previous_stage: For a cascade, the directory of the previous stage's masks.
        continue_prediction: Whether to skip the cases that have a current mask.
        overwrite: Whether to replace the masks that `predict` wrote to `output`.
        num_parts: The number of commands that share the cases.
        part_id: The index of this command among them.
        readers: The number of reader threads. None selects 1 on a CPU, else 3.
        writers: The number of writer threads, with the same default.
        progress_bar: Whether to show a progress bar in a terminal.
        verbose: Whether to log each case's shape and time.

    Returns:
        The `output` directory, the names of the `predicted` and the `kept` cases, the path of the `table`, and
        the flags of those cases that are `flagged`.

    Raises:
        SomeCasesFailed: If some cases have invalid inputs, after the others were predicted.
        UserError: If an argument or the model is invalid, or `output` has files that must not be replaced.
    """
    if not 0 <= part_id < num_parts:
        raise UserError(f"-part_id must be in [0, {num_parts - 1}] for -num_parts {num_parts}; got {part_id}.")
    if continue_prediction and overwrite:
        raise UserError("--continue_prediction and --overwrite are mutually exclusive. Omit one.")
    if format not in OUTPUT_FORMATS:
        raise build_unknown_name_error("format", format, OUTPUT_FORMATS)
    if format != NATIVE_FORMAT:
        require_highdicom(f"--format {format}")
    files = ModelFiles.open(find_model_directory(model, dataset, configuration, trainer, plans), folds, checkpoint)
    images, output = Path(images).expanduser(), Path(output).expanduser()
    previous_stage = None if previous_stage is None else Path(previous_stage).expanduser()
    settings: JsonDict = {
        "model": files.path.name,
        "folds": sorted(files.checkpoints),
        "checkpoint": next(iter(files.checkpoints.values())).name,
        "step_size": step_size,
        "mirroring": mirroring,
        **({"training_orientation": training_orientation} if training_orientation else {}),
        **({"series": [series] if isinstance(series, str) else list(series)} if series else {}),
        **({"output_format": format} if format != NATIVE_FORMAT else {}),
    }
    directory = OutputDirectory(output, files, settings, previous_stage, part_id, save_probabilities, save_uncertainty)
    all_cases = list_input_cases(images, files.file_ending, output)
    if (series or format != NATIVE_FORMAT) and (others := [case.name for case in all_cases if not case.is_dicom]):
        option = "--series" if series else f"--format {format}"
        raise UserError(f"{option} requires DICOM input, and {format_truncated_list(others, 3)} in -i is not. Omit it.")
    cases = all_cases[part_id::num_parts]
    pending = directory.select_pending_cases(images, cases, is_continued=continue_prediction, overwrite=overwrite)

    logger.info("Predicting %d case(s) with %s", len(pending), files)
    with accelerate_torch_import():
        from nnunet_meta.inference.model import Model
        from nnunet_meta.inference.pipeline import PredictionPipeline

    predictor = Model(
        files,
        device=device,
        step_size=step_size,
        mirroring=mirroring,
        on_device=on_device,
        training_orientation=training_orientation,
    )
    predictor.check_previous_stage(previous_stage is not None, "-prev_stage_predictions")
    if not predictor.training_range.has_geometry:
        logger.info("The scans' spacing and size are not checked, as %s has no %s.", files.path.name, FINGERPRINT_FILE)
    default_count = 1 if predictor.device.type == "cpu" else DEFAULT_GPU_THREAD_COUNT
    readers, writers = (max(1, default_count if count is None else count) for count in (readers, writers))
    nnunet_arguments = {
        "list_of_lists_or_source_folder": str(images),
        "output_folder_or_list_of_truncated_output_files": str(output),
        "save_probabilities": save_probabilities,
        "overwrite": not continue_prediction,
        "num_processes_preprocessing": readers,
        "num_processes_segmentation_export": writers,
        "folder_with_segs_from_prev_stage": previous_stage and str(previous_stage),
        "num_parts": num_parts,
        "part_id": part_id,
    }
    directory.start_prediction(cases, pending, nnunet_arguments)
    if overwrite:
        directory.warn_about_other_models([case for case in all_cases if not case.error])
    pipeline = PredictionPipeline(predictor, directory, verbose)
    try:
        pipeline.predict_cases(pending, readers, writers, progress_bar=progress_bar)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The same command resumes with --continue_prediction.") from None
    finally:
        summaries = directory.write_table()
    predicted = [case.name for case in pending if case.name not in pipeline.failed]
    if pipeline.failed:
        raise SomeCasesFailed(predicted, pipeline.failed)
    kept = sorted({case.name for case in cases}.difference(predicted))
    flagged = {case.name: summary.flags for case in cases if (summary := summaries.get(case.name)) and summary.flags}
    return PredictionResult(
        output=str(output), predicted=predicted, kept=kept, table=str(directory.table_path), flagged=flagged
    )


def format_prediction(result: PredictionResult) -> str:
    kept = f", and kept {len(result['kept'])}" if result["kept"] else ""
    lines = [
        f"Wrote {len(result['predicted'])} mask(s) to {result['output']}{kept}.",
        f"Each case's confidence and volumes are in {result['table']}.",
    ]
    if flagged := result["flagged"]:
        names = format_truncated_list(flagged, 3)
        lines.append(f"{len(flagged)} scan(s) are far from the model's training data: {names}. Check their masks.")
    return "\n".join(lines)
