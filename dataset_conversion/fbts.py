"""Cheng's Figshare brain tumor dataset: one MATLAB v7.3 file per slice."""

import re
from functools import partial
from io import BytesIO
from pathlib import Path

import h5py
import numpy as np

from nnunet_meta.data.source import Case, Scan, Source
from nnunet_meta.exceptions import UserError
from nnunet_meta.io.errors import check_voxel_count, wrap_decode_errors
from nnunet_meta.io.masks import remap_labels
from nnunet_meta.io.source_tree import SourceFile, SourceTree, get_unique_file

# The files store no spacing. It is 0.49 mm for 512 pixels, and smaller slices have the same field of view.
FIELD_OF_VIEW_MM = 512 * 0.49
CLASSES = {1: "meningioma", 2: "glioma", 3: "pituitary"}
FOLDS_FILE = "cvind.mat"


def read_source(path: Path, *, classes: bool = False, official_folds: bool = False) -> Source:
    tree = SourceTree(path)
    slices: dict[int, list[SourceFile]] = {}
    fold_files = []
    for file in tree.iterate_files():
        if re.fullmatch(r"\d+\.mat", file.name, re.I):
            slices.setdefault(int(file.name[:-4]), []).append(file)
        elif file.name.lower() == FOLDS_FILE:
            fold_files.append(file)
        elif file.name.lower().endswith(".mat"):
            tree.errors.append(f"{file}: not named like an FBTS slice (1.mat, 2.mat, ...)")
    if not slices:
        hint = "Pass the download from Figshare: PNG copies lack the patient IDs."
        raise tree.build_not_found_error("FBTS slices (1.mat, 2.mat, ...)", hint)
    folds = _read_folds(get_unique_file(fold_files, path / FOLDS_FILE)) if official_folds else None
    return Source(
        # The name puts the caveat into the path of every result.
        name="FBTS-folds-divide-patients" if official_folds else "FBTS",
        channel_names=["T1ce"],
        labels={"background": 0} | ({name: label for label, name in CLASSES.items()} if classes else {"tumour": 1}),
        loaders=[partial(_load_case, number, files, classes, folds) for number, files in sorted(slices.items())],
        reference="Jun Cheng, brain tumor dataset, doi 10.6084/m9.figshare.1512427",
        licence="CC BY 4.0",
        problems=tree.errors,
    )


def _read_folds(file: SourceFile) -> dict[int, int]:
    """Each slice's fold, counted from 0."""
    with wrap_decode_errors(file, "the official folds"), h5py.File(BytesIO(file.read_bytes())) as content:
        check_voxel_count(file, content["cvind"].shape)
        return {number: int(fold) - 1 for number, fold in enumerate(content["cvind"][()].ravel(), 1)}


def _load_case(number: int, files: list[SourceFile], classes: bool, folds: dict[int, int] | None) -> Case:
    file = get_unique_file(files)
    if folds is not None and number not in folds:
        raise UserError(f"{file}: {FOLDS_FILE} has no fold for it")
    expected = "an FBTS slice (MATLAB v7.3 with 'cjdata')"
    with wrap_decode_errors(file, expected), h5py.File(BytesIO(file.read_bytes())) as content:
        record = content["cjdata"]
        image, mask = _read_slice(file, record["image"]), _read_slice(file, record["tumorMask"])
        patient_id = "".join(map(chr, record["PID"][()].ravel())).strip()
        label = int(record["label"][()].item())
        details = {"class": CLASSES[label], "patient_id": patient_id}
    return Case(
        name=f"fbts_{number:04}",
        # IDs that differ only in a trailing letter are one patient.
        patient=re.sub(r"(?<=\d)[A-Za-z]$", "", patient_id),
        channels=[image],
        mask=remap_labels(mask, {1: label}, file) if classes else mask,
        stratum=f"class {label} ({CLASSES[label]})",
        fold=None if folds is None else folds[number],
        details=details,
    )


def _read_slice(file: SourceFile, array: h5py.Dataset) -> Scan:
    check_voxel_count(file, array.shape)
    # MATLAB arrays are column-major.
    return Scan.spaced(np.ascontiguousarray(array[()].T), [FIELD_OF_VIEW_MM / max(array.shape)] * 2)
