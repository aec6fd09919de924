"""Exports a model as an ONNX graph with JSON metadata, and verifies the graph against PyTorch."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.loading import TrainedModel
from nnunet_meta.inference.model_files import DEFAULT_STEP_SIZE
from nnunet_meta.inference.sliding_window import GAUSSIAN_SIGMA
from nnunet_meta.inference.training_orientation import find_input_orientation
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.recipe.stored import PlansEntry
from nnunet_meta.utils.filesystem import JsonDict

METADATA_FORMAT, OPSET, INPUT_NAME, OUTPUT_NAME = 1, 18, "image", "logits"
# Relative to the largest logit. Rounding errors are far smaller.
RELATIVE_TOLERANCE = 1e-3
MAX_FILE_BYTES = 2 * 10**9


class FoldEnsemble(nn.Module):
    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.folds = nn.ModuleList(networks)

    def forward(self, image: Tensor) -> Tensor:
        first, *others = (network(image) for network in self.folds)
        return sum(others, first) / len(self.folds) if others else first


def write_graph(network: nn.Module, shape: Sequence[int], path: Path) -> None:
    """`shape` is that of one sample. The batch axis is dynamic."""
    if sum(weight.nbytes for weight in network.parameters()) > MAX_FILE_BYTES:
        raise UserError("These weights exceed the 2 GB that an ONNX file can hold. Export fewer folds, with -f.")
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network.eval(),
                (torch.zeros(1, *shape),),
                path,
                input_names=[INPUT_NAME],
                output_names=[OUTPUT_NAME],
                opset_version=OPSET,
                dynamic_axes={INPUT_NAME: {0: "batch"}, OUTPUT_NAME: {0: "batch"}},
                # Tracing takes a second where torch.export takes ten to twenty. `verify_graph` catches its errors.
                dynamo=False,
            )
    except RuntimeError as error:
        raise UserError(f"torch cannot export this network to ONNX: {str(error).splitlines()[0]}") from None
    graph = onnx.load(path)
    # torch exports the negative axes of `movedim`, which ONNX does not allow.
    for node in graph.graph.node:
        if node.op_type == "Transpose" and node.attribute:
            axes = node.attribute[0].ints
            axes[:] = [axis % len(axes) for axis in axes]
    onnx.save(graph, path)


def verify_graph(network: nn.Module, shape: Sequence[int], path: Path) -> float:
    """The largest difference between onnxruntime's logits and PyTorch's, relative to the largest logit."""
    # The graph was traced on one sample.
    image = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        expected = torch.cat([network(sample) for sample in image.split(1)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with wrap_decode_errors("The graph that torch exported", "one that onnxruntime can run"):
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        actual = torch.from_numpy(session.run([OUTPUT_NAME], {INPUT_NAME: image.numpy()})[0])
    difference = float((actual - expected).abs().max() / expected.abs().max())
    if not difference <= RELATIVE_TOLERANCE:
        raise UserError(
            f"onnxruntime's logits differ from PyTorch's by {difference:.2g} of the largest logit (tolerance: "
            f"{RELATIVE_TOLERANCE}), so nothing was written. Use 'nnunet-meta predict' for this model."
        )
    return difference


def build_metadata(model: TrainedModel) -> JsonDict:
    """Keys from nnU-Net's plans keep their names."""
    plans, configuration, labels = model.plans_manager.plans, model.configuration_manager, model.label_manager
    planned, patch = configuration.configuration, configuration.patch_size
    intensities = model.plans_manager.foreground_intensity_properties_per_channel
    entry = PlansEntry.from_configuration(planned)
    return {
        "format": METADATA_FORMAT,
        "dataset": plans["dataset_name"],
        "trainer": model.trainer_name,
        "configuration": model.configuration_name,
        "folds": list(model.files.checkpoints),
        "input": {"name": INPUT_NAME, "shape": ["batch", model.input_channel_count, *patch], "type": "float32"},
        "output": {"name": OUTPUT_NAME, "shape": ["batch", model.output_channel_count, *patch], "type": "float32"},
        "channel_names": model.files.channel_names,
        "previous_stage": configuration.previous_stage_name,
        "preprocessing": {
            "file_ending": model.files.file_ending,
            **{key: plans[key] for key in ("image_reader_writer", "transpose_forward", "transpose_backward")},
            "orientation": find_input_orientation(model.files, model.configuration_name),
            "preprocessor_name": configuration.preprocessor_name,
            "steps": entry.recipe.active_steps if entry else {},
            "crop_to_nonzero": True,
            **{key: planned[key] for key in ("normalization_schemes", "use_mask_for_norm", "spacing")},
            "foreground_intensity_properties_per_channel": intensities,
            **{key: value for key, value in planned.items() if key.startswith("resampling_fn_")},
        },
        "patch_size": patch,
        "sliding_window": {
            "step_size": DEFAULT_STEP_SIZE,
            "gaussian_sigma": GAUSSIAN_SIGMA,
            "mirror_axes": list(model.mirror_axes),
        },
        "labels": model.dataset_json["labels"],
        "activation": "sigmoid" if labels.has_regions else "softmax",
        "regions_class_order": labels.regions_class_order,
    }
