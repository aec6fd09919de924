"""The named structures of a segmentation, whatever its format, and their merging into one label map."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import NamedTuple

import numpy as np

from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.resampling import resample_mask
from nnunet_meta.io.scan import Scan

MAX_LISTED_NAMES = 20


class Segment(NamedTuple):
    """One structure. Segments may overlap, and several may have the same name.

    Args:
        name: As the file stores it.
        read_mask: Takes the image that the segment belongs to, and decodes a uint8 mask of 0 and 1. The mask is on
            the image's grid, or on another grid of the same physical space.
        value: Its value in the file's label map, if the format stores one.
    """

    name: str
    read_mask: Callable[[Scan], Scan]
    value: int | None = None


class SegmentLabels:
    """Maps segment names to labels, ignoring letter case, punctuation and, unless it matches, a trailing number.

    Args:
        labels_by_pattern: A pattern is a name that may contain `*`. The label 0 drops a segment. Where segments
            overlap, the later entry takes precedence.
        hint: Tells the user how to assign a segment.
    """

    def __init__(self, labels_by_pattern: Mapping[str, int], hint: str) -> None:
        self.hint = hint
        self._labels = {normalize_name(pattern): label for pattern, label in labels_by_pattern.items()}
        self._labels_in_order = [label for label in dict.fromkeys(self._labels.values()) if label]

    def find_label(self, name: str) -> int | None:
        name = normalize_name(name)
        exact = (self._labels.get(key) for key in (name, re.sub(r"_\d+$", "", name)))
        patterns = sorted(self._labels, key=len, reverse=True)
        matching = (self._labels[pattern] for pattern in patterns if fnmatchcase(name, pattern))
        return next((label for label in chain(exact, matching) if label is not None), None)

    def merge_segments(
        self, segments: Sequence[Segment], image: Scan, source: object, on_note: Callable[[str], None]
    ) -> Scan:
        """One label map on the grid of `image`."""
        groups = defaultdict(list)
        for segment in segments:
            groups[self.find_label(segment.name)].append(segment)
        if unknown := format_truncated_list([repr(it.name) for it in groups.get(None, [])], MAX_LISTED_NAMES):
            # A misspelled segment would otherwise become background.
            if not groups.keys() >= set(self._labels_in_order):
                raise UserError(f"{source}: lacks a label, and has segments that match none: {unknown}. {self.hint}")
            on_note(f"{source}: skipped the segments that match no label: {unknown}")
        voxels = np.zeros(image.voxels.shape, np.min_scalar_type(max(self._labels_in_order, default=0)))
        counts: dict[int, int] = {}
        for label in filter(groups.__contains__, self._labels_in_order):
            union, name = np.zeros(voxels.shape, bool), groups[label][0].name
            for segment in groups[label]:
                mask, description = segment.read_mask(image), f"{source}: '{segment.name}'"
                union |= resample_mask(mask, image, description, on_note, is_header_reliable=True).voxels != 0
            previous = voxels[union]
            counts[label] = previous.size
            for other, count in zip(*np.unique(previous[previous != 0], return_counts=True), strict=True):
                overlap = f"{source}: '{name}' covers {count} of {counts[other]} voxels of '{groups[other][0].name}'"
                if 2 * count > counts[other] and counts[label] > counts[other]:
                    raise UserError(f"{overlap}. List the inner structure last in --labels")
                on_note(f"{overlap}, and takes precedence as the later label")
            voxels[union] = label
        return Scan(voxels, image.grid)


def normalize_name(name: str) -> str:
    return re.sub(r"(?:[^\w*]|_)+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")
