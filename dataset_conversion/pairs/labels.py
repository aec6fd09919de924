"""Maps the values of a user's masks to nnU-Net's labels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nnunet_meta.exceptions import UserError
from nnunet_meta.io.formats import ImageFormat, get_format
from nnunet_meta.io.masks import COLOR_OFFSET, remap_labels, remove_antialiasing
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceFile

SEGMENTS_HINT = "Assign each with --labels NAME=SEGMENT, or drop it with background=SEGMENT, which may contain *"
_LABELS_HINT = ". Name each value with --labels NAME=VALUE"
_WHITE_VALUES = (1, 255, 65535)


class LabelMapping:
    """Parses entries such as `liver`, `tumour=255`, `vessel=#ff0000` or, with `has_names`, `tumour=GTV*`.

    The n-th entry's default value is n.
    """

    def __init__(self, entries: Sequence[str], *, has_names: bool) -> None:
        foreground = [it for it in entries if it.lower().replace(" ", "") not in ("background", "background=0")]
        self.is_binary = len(foreground) == 1 and "=" not in foreground[0]
        pairs = [_parse_label(entry, position, has_names) for position, entry in enumerate(foreground, 1)]
        # nnU-Net requires consecutive labels, with the ignore label last.
        pairs.sort(key=lambda pair: pair[0] == "ignore")
        self.labels_by_name = {name: label for label, name in enumerate(dict.fromkeys(["background", *dict(pairs)]))}
        values = [(value, self.labels_by_name[name]) for name, value in pairs if isinstance(value, int)]
        self.labels_by_value = dict(values)
        patterns = {value: self.labels_by_name[name] for name, value in pairs if isinstance(value, str)}
        self.labels_by_pattern = self.labels_by_name | patterns
        if len(self.labels_by_value) < len(values) or not self.labels_by_name.keys() - {"background", "ignore"}:
            raise UserError(f"--labels {' '.join(entries)}: name at least one structure, and each value once.")

    def remap_mask(self, mask: Scan, file: SourceFile) -> Scan:
        return _remap_white(mask, file) if self.is_binary else _remap_blended(mask, self.labels_by_value, file)


def binarize_mask(mask: Scan, file: SourceFile) -> Scan:
    """The file of one structure may mark it with any one value."""
    with suppress(UserError):
        return _remap_white(mask, file)
    value = round(float(np.nan_to_num(mask.voxels.max())))
    return _remap_blended(mask, {value or 1: 1}, file, ", but its name is that of one structure")


def _remap_white(mask: Scan, file: SourceFile) -> Scan:
    max_value = mask.voxels.max()
    if get_format(file.name) is ImageFormat.JPEG and 192 <= max_value <= 255:
        # Compression adds gray pixels along the edges. Any more of them indicate another label.
        white_count, nonblack_count = (np.count_nonzero(mask.voxels >= level) for level in (192, 64))
        if white_count >= 0.8 * nonblack_count:
            return replace(mask, voxels=(mask.voxels >= 128).astype(np.uint8))
    white = next((value for value in _WHITE_VALUES if abs(float(max_value) - value) < 0.5), 1)
    return _remap_blended(mask, {white: 1}, file)


def _remap_blended(mask: Scan, labels: dict[int, int], file: SourceFile, hint: str = _LABELS_HINT) -> Scan:
    # Most masks have no anti-aliased edges, and need no search for them.
    with suppress(UserError):
        return remap_labels(mask, labels, file)
    return remap_labels(remove_antialiasing(mask, labels), labels, file, hint)


def _parse_label(entry: str, default_value: int, has_names: bool) -> tuple[str, int | str]:
    """The name, and a mask value or a pattern of segment names."""
    match = re.fullmatch(r"\s*([^=]*[^=\s])\s*(?:=\s*(?:(\d{1,7})|#([0-9a-f]{6})|([^=#\s][^=]*))\s*)?", entry, re.I)
    if not match or "," in entry or (match[4] and not has_names):
        raise UserError(f"--labels: invalid label '{entry}'. Use entries such as liver, tumour=255 or vessel=#ff0000.")
    name, number, color, pattern = match.groups()
    value = int(number or default_value)
    if color:
        red, green, blue = bytes.fromhex(color)
        value = red if red == green == blue else COLOR_OFFSET + int(color, 16)
    if value == 0:
        raise UserError(f"--labels: '{entry}' has the value 0, which is reserved for the background.")
    return name.lower() if name.lower() in ("background", "ignore") else name, pattern or value
