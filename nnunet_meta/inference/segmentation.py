"""Converts a network's logits to a mask and probabilities on the input's grid, and stores the probabilities."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import torch
from nnunetv2.inference.export_prediction import convert_predicted_logits_to_segmentation_with_correct_shape
from numpy.typing import NDArray
from torch import Tensor

from nnunet_meta.inference.mask_resampling import has_default_resampling, resample_mask
from nnunet_meta.inference.orientation import restore_array, restore_properties
from nnunet_meta.nnunet_compat import write_properties
from nnunet_meta.utils.filesystem import JsonDict


class Predictor(Protocol):
    """nnU-Net's predictor, or a `Model`."""

    plans_manager: Any
    configuration_manager: Any
    label_manager: Any


class Segmentation(NamedTuple):
    mask: NDArray[Any]
    probabilities: Any = None


@torch.inference_mode()
def convert_logits(
    predictor: Predictor, logits: Tensor, properties: JsonDict, with_probabilities: bool
) -> Segmentation:
    managers = predictor.plans_manager, predictor.configuration_manager, predictor.label_manager
    if not with_probabilities and has_default_resampling(*managers[1:]):
        return Segmentation(resample_mask([logits], logits.shape[1:], properties, *managers))
    result = convert_predicted_logits_to_segmentation_with_correct_shape(
        logits, *managers, properties, with_probabilities, torch.get_num_threads()
    )
    return Segmentation(*result) if with_probabilities else Segmentation(result)


def write_probabilities(probabilities: NDArray[Any], directory: Path, case_name: str, properties: JsonDict) -> None:
    # The format of `numpy.savez_compressed`, whose slower level barely shrinks probabilities.
    with (
        ZipFile(directory / f"{case_name}.npz", "w", ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("probabilities.npy", "w", force_zip64=True) as entry,
    ):
        np.save(entry, np.ascontiguousarray(restore_array(probabilities, properties)))
    # `nnUNetv2_ensemble` reads the geometry from the properties.
    write_properties(directory, case_name, restore_properties(properties))
