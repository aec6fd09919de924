"""Plots one slice of a case as image, reference, prediction, error and Grad-CAM."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.holdout.checks import read_model_configuration
from nnunet_meta.holdout.prediction import get_reference_masks, iterate_network_inputs, load_predictor
from nnunet_meta.inference.predictor import BatchedPredictor
from nnunet_meta.nnunet_compat import FINAL_CHECKPOINT, find_properties
from nnunet_meta.report.plots.gradcam import compute_grad_cam
from nnunet_meta.report.plots.style import BLUE, GREEN, ORANGE, PAGE_WIDTH_INCHES, PINK, RED, SKY, YELLOW, create_figure
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.filesystem import JsonDict

LABEL_COLORS = (GREEN, YELLOW, BLUE, ORANGE, "indigo", "lime", "brown", "cyan", "wheat", "olive", "magenta", "navy")
LEGEND_COLUMN_COUNT = 6
ERROR_COLORS = {"false": RED, "missed": SKY, "other label": PINK}
MAX_UNSCALED_PIXELS = 512


@dataclass(frozen=True)
class CaseSlice:
    """The arrays share a field of view. The masks keep their resolution, and the others have the network's."""

    image: NDArray[Any]
    heatmap: NDArray[Any]
    reference: NDArray[Any]
    prediction: NDArray[Any]
    spacing: tuple[float, ...]


def plot_cases(
    dataset: Dataset, model_directory: Path, predictions: Mapping[str, Path], device: str
) -> Iterator[tuple[str, Figure]]:
    _check_inputs(dataset, model_directory, predictions)
    # Compiling takes longer than predicting three patches.
    with override_environment(nnUNet_compile=False):
        predictor = load_predictor(model_directory, [0], device)
    predictor.network.to(device).eval().requires_grad_(False)
    references, labels = get_reference_masks(dataset, list(predictions)), predictor.label_manager
    foreground = {name: value for name, value in labels.label_dict.items() if name not in ("background", "ignore")}
    values = labels.regions_class_order if labels.has_regions else map(int, foreground.values())
    names = dict(zip(values, foreground, strict=False))
    for case, image, properties in iterate_network_inputs(dataset, predictor, list(predictions)):
        case_slice = _extract_slice(predictor, image, properties, references[case], predictions[case])
        yield case, _plot_slice(case_slice, names)


def _check_inputs(dataset: Dataset, model_directory: Path, cases: Collection[str]) -> None:
    fold, test_cases = ModelDirectory(model_directory).get_fold(0), set(dataset.list_test_cases())
    directory = dataset.preprocessed / read_model_configuration(model_directory)["data_identifier"]
    paths = [fold.find_checkpoint() or fold.path / FINAL_CHECKPOINT]
    paths += [dataset.list_test_images(case)[0] for case in cases if case in test_cases]
    paths += [find_properties(directory, case) or directory / case for case in cases if case not in test_cases]
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise UserError(f"The case figures need {format_truncated_list(missing, 2)}.")


def _extract_slice(predictor: BatchedPredictor, image: torch.Tensor, properties: JsonDict, *masks: Path) -> CaseSlice:
    """The slice along the network's first axis in which the reference and the errors are largest."""
    plans, labels = predictor.plans_manager, predictor.label_manager
    crop = tuple(slice(*bounds) for bounds in properties["bbox_used_for_cropping"])
    reference, prediction = (
        plans.image_reader_writer_class().read_seg(str(mask))[0][0].transpose(plans.transpose_forward)[crop]
        for mask in masks
    )
    if labels.has_ignore_label:
        reference, prediction = (
            np.where(reference == labels.ignore_label, 0, mask) for mask in (reference, prediction)
        )
    foreground = (reference > 0) | (prediction > 0)
    areas = (reference > 0).sum(axis=(1, 2)) + (reference != prediction).sum(axis=(1, 2))
    index = int(areas.argmax()) if areas.any() else len(areas) // 2
    centroid = np.median(np.argwhere(foreground[index]), axis=0) if areas.any() else np.divide(foreground.shape[1:], 2)
    center = ((np.array([index, *centroid]) + 0.5) / foreground.shape * image.shape[1:]).astype(int)
    heatmap = _compute_heatmap(predictor, image, center)
    spacing = tuple(properties["spacing"][axis] for axis in plans.transpose_forward[1:])
    return CaseSlice(
        image[0, center[0]].numpy(),
        heatmap[center[0]],
        reference[index].astype(int),
        prediction[index].astype(int),
        spacing,
    )


def _compute_heatmap(predictor: BatchedPredictor, image: torch.Tensor, center: NDArray[Any]) -> NDArray[Any]:
    """Grad-CAM of one patch, in a volume that is NaN elsewhere."""
    patch, shape = predictor.configuration_manager.patch_size, np.array(image.shape[1:])
    size = np.array([1, *patch][-3:])
    crop_size = np.minimum(size, shape)
    starts = np.clip(center - crop_size // 2, 0, shape - crop_size), (size - crop_size) // 2
    source, target = (tuple(map(slice, start, start + crop_size, strict=True)) for start in starts)
    padded = torch.zeros(len(image), *size)
    padded[:, *target] = image[:, *source]
    inputs = padded.reshape(-1, *patch).to(predictor.device)
    patch_heatmap = compute_grad_cam(predictor.network, inputs, has_background=not predictor.label_manager.has_regions)
    heatmap = np.full(shape.tolist(), np.nan, np.float32)
    heatmap[source] = patch_heatmap.reshape(*size)[target].cpu().numpy()
    return heatmap


def _plot_slice(case_slice: CaseSlice, names: Mapping[int, str]) -> Figure:
    reference, prediction = case_slice.reference, case_slice.prediction
    values = [value for value in np.union1d(reference, prediction).tolist() if value]
    colors = {value: LABEL_COLORS[(value - 1) % len(LABEL_COLORS)] for value in values}
    error_masks = (reference == 0) & (prediction > 0), (reference > 0) & (prediction == 0), reference != prediction
    overlays = {
        "Image": None,
        "Reference": _colorize_mask(reference, colors),
        "Prediction": _colorize_mask(prediction, colors),
        "Error": _colorize_mask(np.select(error_masks, [1, 2, 3]), dict(enumerate(ERROR_COLORS.values(), 1))),
        "Grad-CAM": case_slice.heatmap,
    }
    height, width = np.multiply(reference.shape, case_slice.spacing)
    figure = create_figure(0.65 + PAGE_WIDTH_INCHES / len(overlays) * min(1.5, height / width))
    image_options: dict[str, Any] = {
        "extent": (0, width, height, 0),
        "interpolation": "none" if max(reference.shape) <= MAX_UNSCALED_PIXELS else "auto",
    }
    low, high = np.percentile(case_slice.image, [0.5, 99.5])
    for axes, (title, overlay) in zip(figure.subplots(1, len(overlays)), overlays.items(), strict=True):
        axes.imshow(case_slice.image, cmap="gray", vmin=low, vmax=high, **image_options)
        if overlay is not None:
            axes.imshow(overlay, cmap="inferno", vmin=0, vmax=1, alpha=1 if title == "Error" else 0.65, **image_options)
        axes.set_title(title)
        axes.set_axis_off()
    entries = [(names.get(value, str(value)), colors[value]) for value in values[: len(LABEL_COLORS)]]
    patches = [Patch(color=color, label=name) for name, color in (*entries, *ERROR_COLORS.items())]
    figure.legend(handles=patches, loc="outside lower center", ncols=LEGEND_COLUMN_COUNT)
    return figure


def _colorize_mask(mask: NDArray[Any], colors: Mapping[int, str]) -> NDArray[Any]:
    return to_rgba_array([colors.get(value, "none") for value in range(mask.max() + 1)])[mask]
