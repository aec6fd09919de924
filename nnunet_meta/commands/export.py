"""`nnunet-meta export`."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypedDict

from nnunet_meta.exceptions import UserError, get_choice
from nnunet_meta.inference.model_files import ModelFiles, find_model_directory
from nnunet_meta.nnunet_compat import FINAL_CHECKPOINT, is_reorienting_reader
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.manifest import record_outputs
from nnunet_meta.outputs.signatures import has_json_keys, is_written_before
from nnunet_meta.outputs.staging import stage_directory, stage_files
from nnunet_meta.utils.filesystem import write_json
from nnunet_meta.utils.interpreter import accelerate_torch_import
from nnunet_meta.utils.logging import logger

__all__ = ["export"]


class OnnxExportResult(TypedDict):
    graph: str
    description: str
    checked_difference: float


class NnunetExportResult(TypedDict):
    model: str
    required_orientation: str | None


type ExportResult = OnnxExportResult | NnunetExportResult


def export(
    output: Path | str,
    *,
    model: Path | str | None = None,
    dataset: int | str | None = None,
    configuration: str | None = None,
    trainer: str | None = None,
    plans: str | None = None,
    folds: Sequence[int | str] | None = None,
    checkpoint: str = FINAL_CHECKPOINT,
    format: str = "onnx",
    overwrite: bool = False,
) -> ExportResult:
    """Export a model for use without this package.

    Args:
        output: The `.onnx` file, or for the format `nnunet` the new model directory.
        model: A model directory, in place of `dataset`, `configuration`, `trainer` and `plans`.
        dataset: The dataset's ID or name.
        configuration: The model's configuration, if several have a model.
        trainer: The model's trainer. None selects `nnUNetTrainer`, or the only one with a model.
        plans: The model's plans. None selects `nnUNetPlans`, or the only ones with a model.
        folds: The folds to export. None selects those that have `checkpoint`.
        checkpoint: The checkpoint's file name in each fold, with or without its suffix.
        format: `onnx`, or `nnunet` for a plain nnU-Net model directory.
        overwrite: Whether to replace an earlier export at `output`.

    Returns:
        For `onnx`, the paths of the `graph` and its JSON `description`, and the `checked_difference` from PyTorch.
        For `nnunet`, the `model` directory, and the `required_orientation` of scans if its reader does not reorient.

    Raises:
        UserError: If the model is invalid or has no equivalent in `format`, or `output` must not be replaced.
    """
    write_model = get_choice("--format", format, {"onnx": _export_onnx, "nnunet": _export_nnunet})
    files = ModelFiles.open(find_model_directory(model, dataset, configuration, trainer, plans), folds, checkpoint)
    return write_model(files, Path(output).expanduser(), overwrite)


def _export_onnx(files: ModelFiles, graph: Path, overwrite: bool) -> ExportResult:
    if not all(map(find_spec, ("onnx", "onnxruntime"))):
        raise UserError("export needs onnx and onnxruntime. Install them with: pip install 'nnunet-meta[onnx]'")
    if graph.suffix != ".onnx" or graph.is_dir():
        raise UserError(f"-o must name a file such as model.onnx; got {graph}. For a directory, add --format nnunet.")
    metadata = graph.with_suffix(".json")
    is_export = has_json_keys(metadata, "format", "checked_difference")
    guard = OutputGuard("export", [files.path], overwrite, lambda path: is_export and is_written_before(path, metadata))
    for path in (metadata, graph):
        guard.check_file(path)

    logger.info("Exporting %s", files)
    with accelerate_torch_import():
        from nnunet_meta.inference import onnx_export
        from nnunet_meta.inference.loading import TrainedModel

    model = TrainedModel(files)
    network = onnx_export.FoldEnsemble([model.load_network(fold) for fold in files.checkpoints])
    shape = [model.input_channel_count, *model.configuration_manager.patch_size]
    with stage_files(graph) as staged:
        onnx_export.write_graph(network, shape, staged / graph.name)
        difference = onnx_export.verify_graph(network, shape, staged / graph.name)
        write_json(staged / metadata.name, onnx_export.build_metadata(model) | {"checked_difference": difference})
    return OnnxExportResult(graph=str(graph), description=str(metadata), checked_difference=difference)


def _export_nnunet(files: ModelFiles, directory: Path, overwrite: bool) -> ExportResult:
    OutputGuard("export", [files.path], overwrite).check_replaced_directory(directory)
    with accelerate_torch_import():
        from nnunet_meta.inference import nnunet_export
        from nnunet_meta.inference.loading import TrainedModel
        from nnunet_meta.inference.training_orientation import find_input_orientation

    model = TrainedModel(files)
    plans = nnunet_export.build_nnunet_plans(model)
    logger.info("Exporting %s", files)
    # `nnUNetv2_hub package` needs the validation masks. An export elsewhere may be shared, so it omits them.
    is_sibling = directory.resolve().parent == files.path.resolve().parent
    with stage_directory(directory, [directory] * directory.is_dir()) as staged:
        nnunet_export.write_nnunet_model(model, plans, staged, with_validation=is_sibling)
        record_outputs("export", staged, staged)
    reorients = is_reorienting_reader(plans["image_reader_writer"])
    orientation = None if reorients else find_input_orientation(files, model.configuration_name)
    return NnunetExportResult(model=str(directory), required_orientation=orientation)


def format_export(result: Mapping[str, Any]) -> str:
    if "model" in result:
        orientation = result["required_orientation"]
        note = f" Its reader does not reorient, so give nnU-Net scans stored as {orientation}." if orientation else ""
        return f"Wrote {result['model']}, which nnU-Net loads without nnunet-meta.{note}"
    return (
        f"Wrote {result['graph']} and {result['description']}. "
        f"onnxruntime's logits differ from PyTorch's by at most {result['checked_difference']:.1g} of the largest."
    )
