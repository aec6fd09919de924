"""Writes an ensemble's masks."""

import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_meta.data.model_directory import DATASET_FILE, PLANS_FILE
from nnunet_meta.data.source import read_scan
from nnunet_meta.ensemble.members import EnsembleMembers
from nnunet_meta.ensemble.rule import EnsembleRule
from nnunet_meta.io.orientation import RAS, permute_axis_values, reorient_array
from nnunet_meta.io.scan import Scan, get_scan_orientation
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.manifest import record_outputs
from nnunet_meta.outputs.staging import stage_files

COMMAND = "fuse apply"
# `nnUNetv2_apply_postprocessing` reads both.
COPIED_FILES = (DATASET_FILE, PLANS_FILE)


def write_masks(
    members: EnsembleMembers, rule: EnsembleRule, output: Path, *, overwrite: bool, fusion: Path | str | None = None
) -> None:
    """No mask appears in `output` before all are computed."""
    first = members.predictions[0]
    inputs = {path for member in members.predictions for path in (member.metadata_directory, *member.masks.values())}
    names = [*(first.masks[case].name for case in members.cases), *COPIED_FILES]
    OutputGuard(COMMAND, [*inputs, fusion], overwrite).check_directory(output, names)
    with stage_files(output / COPIED_FILES[-1]) as staged:

        def write_case(case: str) -> None:
            grid = members.read_first_mask(case)
            average = rule.average_probabilities(members.iterate_probabilities(case, grid))
            mask = rule.remove_small_lesions(rule.compute_mask(average, members.targets), math.prod(grid.spacing))
            _write_mask(first.masks[case], mask, staged / first.masks[case].name, members)

        members.map_cases(write_case)
        for name in COPIED_FILES:
            shutil.copyfile(first.metadata_directory / name, staged / name)
        record_outputs(COMMAND, staged, output)


def _write_mask(template: Path, mask: NDArray[Any], path: Path, members: EnsembleMembers) -> None:
    """Writes `mask` with the geometry of `template`."""
    if path.name.endswith(".nii.gz"):
        scan = read_scan(template)
        if members.is_reoriented and (orientation := get_scan_orientation(scan)):
            mask = reorient_array(
                mask.reshape(permute_axis_values(scan.voxels.shape, orientation, RAS)), RAS, orientation
            )
        Scan(mask.reshape(scan.voxels.shape), scan.grid).save(path)
        return
    voxels, properties = members.reader_writer.read_seg(str(template))
    members.reader_writer.write_seg(np.reshape(mask, voxels.shape[1:]), str(path), properties)
