"""Reads the masks of matched cases: label maps, files with named segments, or one file per structure."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from nnunet_meta.data.source import Note, Scan
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.errors import map_collecting_errors
from nnunet_meta.io.formats import split_format
from nnunet_meta.io.mask_reader import read_segments
from nnunet_meta.io.reader import read_single_channel
from nnunet_meta.io.resampling import resample_mask
from nnunet_meta.io.scan import align_scan
from nnunet_meta.io.segments import MAX_LISTED_NAMES, Segment, SegmentLabels, normalize_name
from nnunet_meta.io.source_tree import SourceFile, get_unique_file

from .labels import SEGMENTS_HINT, LabelMapping, binarize_mask
from .patterns import MatchedCase, PathPattern

DEFAULT_LABEL = "foreground"
_GENERIC_WORDS = "masks?|seg|segmentations?|labels?"

type _Structures = list[tuple[str, int | None]]  # each name, with its value in the file's label map


class MaskReader:
    """Decides from the names in all cases how structures become labels, so that a label has one meaning."""

    def __init__(
        self, pattern: PathPattern | None, cases: Sequence[MatchedCase], entries: Sequence[str], *, apply_exif: bool
    ) -> None:
        self.pattern, self.notes = pattern, list[Note]()
        self._read_scan = partial(read_single_channel, apply_exif=apply_exif)
        segments_by_case, files_by_case = list[_Structures](), list[_Structures]()
        for case in cases if pattern else ():
            segments_by_case.append([])
            files_by_case.append([])
            for name, files in self._group_files(case).items():
                # A damaged file is reported when its case is loaded.
                with suppress(UserError):
                    if (segments := read_segments(files[0])) is not None:
                        segments_by_case[-1] += [(segment.name, segment.value) for segment in segments]
                    elif name:
                        files_by_case[-1].append((name, None))
        names_by_case = [[name for name, _ in structures] for structures in (*segments_by_case, *files_by_case)]
        names = sorted({normalize_name(name) for names in names_by_case for name in names})
        if not entries and any(len(set(map(_strip_number, it)) - {""}) > 1 for it in names_by_case):
            entries = [name for name in names if name]
            self.notes.append(f"the labels are the masks' names: {format_truncated_list(entries, MAX_LISTED_NAMES)}")
        self.labels = LabelMapping(entries or [DEFAULT_LABEL], has_names=bool(names) or not pattern)
        self._segment_labels = SegmentLabels(self.labels.labels_by_pattern, SEGMENTS_HINT)
        self._has_named_files = any(self._is_label(name) for structures in files_by_case for name, _ in structures)
        if not any(map(self._is_label, names)) and (labels := self._map_unmatched_segments(segments_by_case)):
            self._segment_labels = SegmentLabels(labels, SEGMENTS_HINT)

    def read_case(
        self, case: MatchedCase, channels: Sequence[Scan], notes: list[Note], *, is_registered: bool
    ) -> Scan | None:
        """On the first of the stored `channels`. If they failed to load, it reports only the errors that need none."""
        if not (groups := self._group_files(case)):
            raise UserError(f"{case.name}: the mask is missing ('{self.pattern and self.pattern.text}')")
        segments: list[Segment] = []
        masks: dict[str, Scan] = {}
        align_mask = partial(_align_mask, channels=channels, on_note=notes.append, is_registered=is_registered)

        def read_structure(file: SourceFile, _: Scan) -> Scan:
            return align_mask(binarize_mask(self._read_scan(file), file), str(file))

        def read_file(name: str) -> None:
            file = get_unique_file(groups[name])
            if (stored := read_segments(file)) is not None:
                segments.extend(stored)
            elif self._has_named_files:
                segments.append(Segment(name or file.name, partial(read_structure, file)))
            else:
                masks[name] = self.labels.remap_mask(self._read_scan(file), file)

        map_collecting_errors(read_file, groups)
        if not channels:
            return None
        image = channels[0]
        self._check_distinct_labels(masks, case.name)
        parts = [align_mask(mask, f"{case.name}: the mask") for mask in masks.values()]
        if segments or not parts:
            parts.append(self._segment_labels.merge_segments(segments, image, case.name, notes.append))
        union, *others = parts
        for other in others:
            if ((other.voxels != union.voxels) & (other.voxels != 0) & (union.voxels != 0)).any():
                raise UserError(f"{case.name}: its masks overlap with different labels")
            union = Scan(np.maximum(union.voxels, other.voxels), image.grid)
        return union

    def _is_label(self, name: str) -> bool:
        return bool(self._segment_labels.find_label(name))

    def _group_files(self, case: MatchedCase) -> dict[str, list[SourceFile]]:
        """By structure name. The files of one name are duplicates, as in an archive and its extracted directory."""
        groups = defaultdict(list)
        if self.pattern:
            for file in case.files[self.pattern]:
                groups[_parse_structure_name(self.pattern, case, file)].append(file)
        return groups

    def _map_unmatched_segments(self, segments_by_case: list[_Structures]) -> dict[str, int]:
        """Empty unless each case has one structure for the one label, or the stored values identify the names."""
        if self.labels.is_binary and all(len(dict(structures)) <= 1 for structures in segments_by_case):
            return {"*": 1}
        pairs = {(normalize_name(name), value) for structures in segments_by_case for name, value in structures}
        is_unique = all(len({value for _, value in it}) == len(dict(it)) for it in segments_by_case)
        if not is_unique or len(dict(pairs)) < len(pairs):
            return {}
        labels = self.labels.labels_by_value
        return {name: label for value, label in labels.items() for name, stored in sorted(pairs) if stored == value}

    def _check_distinct_labels(self, masks: dict[str, Scan], case: str) -> None:
        """Binary files of different structures would all become the first of several labels."""
        if len(masks) > 1 and len(self.labels.labels_by_name.keys() - {"background", "ignore"}) > 1:
            names = {_strip_number(name) for name, mask in masks.items() if mask.voxels.max() == 1}
            if len(names) > 1:
                raise UserError(f"{case}: no label is named like its masks {', '.join(masks)}. {SEGMENTS_HINT}")


def _align_mask(
    mask: Scan, description: str, *, channels: Sequence[Scan], on_note: Callable[[Note], None], is_registered: bool
) -> Scan:
    image = channels[0]
    if mask.exif_orientation != image.exif_orientation and mask.voxels.shape == image.voxels.shape:
        on_note(f"{description} and its image differ in EXIF orientation. Each is read as viewers show it")
    index = _find_matching_channel(mask, channels) if channels[1:] else None
    if index and is_registered:
        raise UserError(f"{description} is on the grid of channel {index}, which --register moves. List that one first")
    return resample_mask(mask, image, description, on_note, is_header_reliable=bool(index))


def _find_matching_channel(mask: Scan, channels: Sequence[Scan]) -> int | None:
    for index, channel in enumerate(channels):
        with suppress(UserError):
            align_scan(channel, mask, "the mask")
            return index
    return None


def _parse_structure_name(pattern: PathPattern, case: MatchedCase, file: SourceFile) -> str:
    """The text that `*` and `{label}` match, without the case's name and words such as "mask"."""
    template = split_format(pattern.text.replace("\\", "/").removeprefix("./").strip("/").removesuffix(".*"))[0]
    regex = ""
    for token in re.split(r"(\{\w+\}|\*)", template):
        if token.lower() in ("*", "{label}"):
            regex += "([^/]*)"
        else:
            regex += re.escape(case.fields.get(token[1:-1].lower(), token) if token.startswith("{") else token)
    paths = "/".join([*file.directory.parts, split_format(file.name)[0]]), "/".join(file.directory.parts)
    match = next(filter(None, (re.search(f"(?:^|/){regex}$", path, re.I) for path in paths)), None)
    name = normalize_name("_".join(match.groups()) if match else file.name * ("*" in template))
    words = f"{re.escape(normalize_name(case.name))}(?=_\\D)|{_GENERIC_WORDS}"
    return re.sub(f"^(?:{words})_|_(?:{_GENERIC_WORDS})$", "", name)


def _strip_number(name: str) -> str:
    return re.sub(r"[\d_]+$", "", normalize_name(name))
