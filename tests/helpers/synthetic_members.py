"""Directories of probabilities in nnU-Net's format, computed from reference masks instead of by a network."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nnunetv2.imageio.reader_writer_registry import recursive_find_reader_writer_by_name
from scipy.ndimage import gaussian_filter

from nnunet_meta.nnunet_compat import write_properties
from nnunet_meta.utils.filesystem import write_json

ONE_LABEL = {"labels": {"background": 0, "lesion": 1}}
LABELS = {"labels": {"background": 0, "core": 2, "lesion": 1, "ignore": 3}}
REGIONS = {"labels": {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}, "regions_class_order": [1, 2]}


@dataclass
class SyntheticCohort:
    """Each case has a ball, with a core and an ignored edge where its labels have them."""

    directory: Path
    dataset_json: dict
    case_count: int = 10
    shape: tuple = (24, 20)
    suffix: str = ".nii.gz"
    reader: str = "SimpleITKIO"

    def __post_init__(self):
        self.references, self.cases = self.directory / "references", [f"case_{n:03}" for n in range(self.case_count)]
        self.references.mkdir(parents=True)
        for index, case in enumerate(self.cases):
            offsets = np.indices(self.shape).T - np.array(self.shape) * (0.4 + index % 3 / 10)
            distance = np.linalg.norm(offsets, axis=-1).T
            mask = (distance < 6).astype(np.uint8)
            if "core" in self.dataset_json["labels"]:
                mask[distance < 3], mask[:, :5] = 2, 3
            image = sitk.GetImageFromArray(mask)
            if self.suffix != ".png":
                image.SetSpacing((0.5, 2, 3)[: mask.ndim])
                image.SetOrigin((index, -7, 2)[: mask.ndim])
            sitk.WriteImage(image, self.references / (case + self.suffix))

    def write_member(self, name, compute_logits):
        """`compute_logits` takes a case's index and, for each foreground channel, 1 inside and -1 outside."""
        directory, io = self.directory / name, recursive_find_reader_writer_by_name(self.reader)()
        plans = {"plans_name": name, "image_reader_writer": self.reader, "configurations": {}}
        write_json(directory / "plans.json", plans)
        write_json(directory / "dataset.json", self.dataset_json | {"file_ending": self.suffix})
        for index, case in enumerate(self.cases):
            (reference,), properties = io.read_seg(str(self.references / (case + self.suffix)))
            values = [
                value for key, value in self.dataset_json["labels"].items() if key not in ("background", "ignore")
            ]
            is_regions = "regions_class_order" in self.dataset_json
            inside = np.stack([np.isin(reference, value) for value in (values if is_regions else sorted(values))])
            odds = np.exp(compute_logits(index, 2.0 * inside - 1))
            if not is_regions:
                odds = np.concatenate([np.ones_like(odds[:1]), odds])
            probabilities = odds / (1 + odds if is_regions else odds.sum(axis=0))
            np.savez_compressed(directory / f"{case}.npz", probabilities=probabilities.astype(np.float32))
            write_properties(directory, case, properties)
            io.write_seg(inside[0].astype(np.uint8), str(directory / (case + self.suffix)), properties)
        return directory


def make_noisy_logits(signal, noise, seed=0, shift=0, smoothing=0):
    def compute_logits(index, truth):
        field = gaussian_filter(np.random.default_rng([seed, index]).normal(size=truth.shape), smoothing)
        return signal * truth + noise * field / field.std() + shift

    return compute_logits
