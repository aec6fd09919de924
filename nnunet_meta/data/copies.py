"""Groups cases whose images are copies or near copies, so that each group counts as one patient."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from nnunet_meta.data.patients import COPIES_FORMAT, CopyGroups, merge_overlapping
from nnunet_meta.data.similarity import SimilarityIndex
from nnunet_meta.data.thumbnails import Thumbnail
from nnunet_meta.utils.filesystem import JsonDict


def get_file_signature(paths: Iterable[Path]) -> str:
    return " ".join(f"{status.st_size}:{status.st_mtime_ns}" for status in map(Path.stat, paths))


def build_copy_record(groups: CopyGroups, signatures: Mapping[str, str | None]) -> JsonDict:
    """`signatures` has each case that was compared, with None for one that had no raw image."""
    return {"format": COPIES_FORMAT, "groups": groups, "signatures": dict(signatures)}


def find_equal_images(digests: Mapping[str, bytes | None]) -> CopyGroups:
    cases_by_digest = defaultdict(list)
    for case, digest in sorted(digests.items()):
        if digest is not None:
            cases_by_digest[digest].append(case)
    return [cases for cases in cases_by_digest.values() if len(cases) > 1]


def find_copies(thumbnails: Mapping[str, Thumbnail | None], equal_images: Iterable[Collection[str]] = ()) -> CopyGroups:
    """Sorted groups of two or more cases. They include `equal_images`, which need no texture to be recognized."""
    groups = merge_overlapping(equal_images)
    repeated = {case for group in groups for case in group[1:]}
    by_dimensions: dict[int, dict[str, Thumbnail]] = defaultdict(dict)
    for case in sorted(thumbnails.keys() - repeated):
        if (thumbnail := thumbnails[case]) is not None:
            by_dimensions[thumbnail.ndim][case] = thumbnail
    for comparable in by_dimensions.values():
        if len(comparable) > 1:
            groups += _find_near_copies(comparable)
    return merge_overlapping(groups)


def _find_near_copies(thumbnails: Mapping[str, Thumbnail]) -> CopyGroups:
    cases, index = list(thumbnails), SimilarityIndex(np.stack(list(thumbnails.values())))
    queries, labels = np.arange(len(cases)), np.arange(len(cases))
    groups: list[list[int]] = []
    # A query yields only its closest copies, so the images that matched are queried again, outside their group.
    while queries.size:
        pairs = index.find_pairs(queries, labels)
        groups = merge_overlapping([*groups, *zip(pairs.queries.tolist(), pairs.references.tolist(), strict=True)])
        for group in groups:
            labels[group] = group[0]
        queries = np.unique(pairs.queries)
    return [[cases[member] for member in group] for group in groups]
