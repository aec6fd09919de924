"""Checks that a method's brain mask erases no labeled voxels, as it would in other organs or at the skull."""

import math
from statistics import fmean

import numpy as np
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunet_meta.exceptions import UserError
from nnunet_meta.preprocessing.brain_extraction import find_mask_channel, get_brain_mask
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.stored import PlansEntry
from nnunet_meta.utils.filesystem import JsonDict

MAX_ERASED_FRACTION = 0.01
# The sampled cases contain about this many voxels, which takes a few seconds.
SAMPLED_VOXEL_COUNT, MIN_CASE_COUNT, MAX_CASE_COUNT = 5e7, 5, 200


def check_brain_mask(plans: BasePlans, files: dict[str, JsonDict]) -> None:
    """Skipped if the user set `brain_mask` explicitly."""
    entry = PlansEntry.from_configuration(plans.configuration)
    if not entry or entry.recipe.brain_mask != "auto" or not entry.request or entry.request.set.brain_mask:
        return
    manager = PlansManager(plans.plans)
    reader, labels = manager.image_reader_writer_class(), manager.get_label_manager(plans.dataset_json)
    voxels_per_case = math.prod(manager.original_median_shape_after_transp)
    case_count = np.clip(SAMPLED_VOXEL_COUNT / voxels_per_case, MIN_CASE_COUNT, MAX_CASE_COUNT)
    erased = {}
    for case in sorted(files)[:: math.ceil(len(files) / case_count)]:
        channels, properties = reader.read_images(files[case]["images"])
        is_labeled = np.isin(reader.read_seg(files[case]["label"])[0][0], labels.foreground_labels)
        if is_labeled.any():
            brain = get_brain_mask(channels, properties["spacing"], find_mask_channel(plans.dataset_json))
            erased[case] = 1 - float(brain[is_labeled].mean())
    if erased and (fraction := fmean(erased.values())) > MAX_ERASED_FRACTION:
        raise UserError(
            f"The brain mask of '{entry.request.method}' would erase {fraction:.1%} of the labeled voxels in "
            f"{len(erased)} sampled cases, most in {max(erased, key=erased.__getitem__)}. Add --set brain_mask=none, "
            "or add your own masks as a channel named brain_mask. With --set brain_mask=auto it always applies."
        )
