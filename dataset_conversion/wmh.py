"""The WMH Segmentation Challenge, in the layout of 2017 or in the later one with the test set."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nnunet_meta.data.source import Case, Scan, Source, case_name
from nnunet_meta.io.errors import map_collecting_errors
from nnunet_meta.io.formats import ImageFormat, split_format
from nnunet_meta.io.reader import read_single_channel
from nnunet_meta.io.source_tree import SourceFile, SourceTree, get_unique_file

from .subsets import TEST, infer_subsets

CHANNELS, MASK = ("FLAIR", "T1"), "wmh"
# The layout of 2017 names Amsterdam by its only scanner.
_SITES = {"utrecht": "Utrecht", "singapore": "Singapore", "amsterdam": "Amsterdam", "ge3t": "Amsterdam_GE3T"}

type Parts = tuple[str, ...]


class _CaseKey(NamedTuple):
    subset: str
    site: str
    number: str


def read_source(path: Path, *, with_masks: bool = True) -> Source:
    tree = SourceTree(path)
    if not (directories := _find_case_directories(tree)):
        raise tree.build_not_found_error("WMH cases, with pre/FLAIR.nii.gz, pre/T1.nii.gz and wmh.nii.gz")
    subsets = infer_subsets({parts: parts[:-1] for parts in directories})
    cases: defaultdict[_CaseKey, list[SourceFile]] = defaultdict(list)
    for parts, files in directories.items():
        cases[_CaseKey(subsets[parts], _parse_site(parts), parts[-1])] += files
    labeled_subsets = {key.subset for key, files in cases.items() if _select_files(MASK, files) and with_masks}
    return Source(
        name="WMH",
        channel_names=CHANNELS,
        labels={"background": 0, "lesion": 1, "ignore": 2},
        loaders=[partial(_load_case, key, cases[key], key.subset in labeled_subsets) for key in sorted(cases)],
        reference="Kuijf et al., IEEE Transactions on Medical Imaging 2019; data doi 10.34894/AECRSD",
        licence="CC BY-NC 4.0",
        problems=tree.errors,
    )


def _find_case_directories(tree: SourceTree) -> dict[Parts, list[SourceFile]]:
    """Each with its masks and the images in `pre`. Those in `orig` lack bias field correction."""
    cases: defaultdict[Parts, list[SourceFile]] = defaultdict(list)
    for directory in tree.iterate_directories():
        parts = [part.lower() for part in directory.parts]
        if "additional_annotations" in parts:
            continue
        if parts[-1] in ("pre", "orig") and parts[1:]:
            images = [file for name in CHANNELS for file in _select_files(name, directory.list_files())]
            cases[directory.parts[:-1]] += images if parts[-1] == "pre" else []
        elif masks := _select_files(MASK, directory.list_files()):
            cases[directory.parts] += masks
    return cases


def _select_files(stem: str, files: list[SourceFile]) -> list[SourceFile]:
    return [file for file in files if split_format(file.name.lower()) == (stem.lower(), ImageFormat.NIFTI)]


def _parse_site(parts: Parts) -> str:
    *_, grandparent, parent, _ = ("", "", *parts)
    return f"Amsterdam_{case_name(parent)}" if grandparent.lower() == "amsterdam" else _SITES.get(parent.lower(), "")


def _load_case(key: _CaseKey, files: list[SourceFile], has_mask: bool) -> Case:
    name = case_name(f"{TEST if key.subset == TEST else ''} {key.site or 'wmh'} {key.number}")

    def read_role(role: str) -> Scan:
        return read_single_channel(get_unique_file(_select_files(role, files), f"{name} ({role}.nii.gz)"))

    scans = map_collecting_errors(read_role, [*CHANNELS, MASK] if has_mask else CHANNELS)
    mask = scans.pop() if has_mask else None
    details = {"site": key.site} if key.site else {}
    return Case(name, name, scans, mask, stratum=key.site, is_test=key.subset == TEST, details=details)
