"""LUNA16: scans from LIDC-IDRI as MetaImage files, with automatic lung masks of the same names."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from nnunet_meta.data.source import Case, Source, case_name
from nnunet_meta.io.formats import ImageFormat, split_format
from nnunet_meta.io.masks import remap_labels
from nnunet_meta.io.reader import read_single_channel
from nnunet_meta.io.source_tree import SourceFile, SourceTree, get_unique_file

# The two lungs, and the airway.
LABELS = {3: 1, 4: 1, 5: 0}


def read_source(path: Path, *, with_masks: bool = True) -> Source:
    tree = SourceTree(path)
    images: defaultdict[str, list[SourceFile]] = defaultdict(list)
    masks: defaultdict[str, list[SourceFile]] = defaultdict(list)
    for file in tree.iterate_files():
        name, image_format = split_format(file.name)
        if image_format is ImageFormat.METAIMAGE:
            is_mask = len(file.directory.parts) > 1 and re.search("seg|mask", file.directory.parts[-1], re.I)
            (masks if is_mask else images)[name].append(file)
    if not images:
        raise tree.build_not_found_error("LUNA16 scans (subset0/<series UID>.mhd, ...)")
    if with_masks and not masks:
        raise tree.build_not_found_error("lung masks", "Put seg-lungs-LUNA16 beside the subsets; -o needs no masks.")
    # All masks are in one archive, and the scans in ten.
    unused_count = len(masks.keys() - images.keys())
    return Source(
        name="LUNA16",
        channel_names=["CT"],
        labels={"background": 0, "lung": 1},
        loaders=[partial(_load_case, it, images[it], masks[it] if with_masks else None) for it in sorted(images)],
        reference="Setio et al., Medical Image Analysis 2017, arXiv:1612.08012; scans from LIDC-IDRI",
        licence="CC BY 4.0",
        problems=tree.errors,
        notes=[f"{unused_count} masks have no scan"] if unused_count else [],
    )


def _load_case(name: str, images: list[SourceFile], masks: list[SourceFile] | None) -> Case:
    mask = None
    if masks is not None:
        file = get_unique_file(masks, f"seg-lungs-LUNA16/{name}.mhd")
        mask = remap_labels(read_single_channel(file), LABELS, file)
    return Case(case_name(name), None, [read_single_channel(get_unique_file(images))], mask)
