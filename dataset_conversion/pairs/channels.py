"""Reads and names the channels of matched cases. Each image pattern yields one or more."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from nnunet_meta.data.input_options import InputOptions
from nnunet_meta.data.source import Note, Scan
from nnunet_meta.exceptions import UserError, build_unknown_name_error, format_truncated_list
from nnunet_meta.io.channel_alignment import align_channels
from nnunet_meta.io.errors import map_collecting_errors
from nnunet_meta.io.formats import is_raster
from nnunet_meta.io.raster import ColorMode, is_color_raster
from nnunet_meta.io.reader import may_be_dicom, read_image

from .patterns import MatchedCase, PathPattern

_COLOR_MODES: dict[str, ColorMode] = {"grey": "grey", "gray": "grey", "rgb": "rgb"}


class ChannelReader:
    def __init__(
        self,
        patterns: Sequence[PathPattern],
        cases: Sequence[MatchedCase],
        colors: Sequence[str],
        *,
        apply_exif: bool,
        options: InputOptions,
    ) -> None:
        """One pattern may serve all of `options.series`."""
        patterns = [*patterns] * len(options.series) if options.series and len(patterns) == 1 else patterns
        if options.series and len(options.series) != len(patterns):
            raise UserError(f"--series takes one value per pattern of --images; got {len(options.series)}.")
        self.patterns, self.cases, self.options = patterns, cases, options
        self._read_image = partial(read_image, apply_exif=apply_exif, fill_gaps=options.fill_gaps)
        # What `resolve_names` read, until `read_case` takes it.
        self._cache: dict[tuple[int, int], tuple[list[Scan], list[Note]]] = {}
        if unknown := [color for color in colors if color.lower() not in _COLOR_MODES]:
            raise build_unknown_name_error("colour", unknown[0], ("grey", "rgb"))
        if len(colors) not in (0, 1, len(patterns)):
            raise UserError(f"--colour takes one value, or one per pattern of --images; got {len(colors)}.")
        modes = [_COLOR_MODES[color.lower()] for color in colors] * (len(patterns) if len(colors) == 1 else 1)
        self.color_modes = modes or [self._detect_color_mode(pattern) for pattern in patterns]

    def resolve_names(self, names: Sequence[str]) -> list[str]:
        """`names` is empty, or has one name per channel or per pattern."""
        counts = [self._count_channels(index) for index in range(len(self.patterns))]
        if len(names) == sum(counts):
            return list(names)
        if names and len(names) != len(counts):
            raise UserError(f"--channels has {len(names)} names, but the images have {sum(counts)} channels.")
        resolved = []
        for index, count in enumerate(counts):
            stem = names[index] if names else self._get_default_name(index)
            suffixes = "RGB" if count == 3 and self.color_modes[index] == "rgb" else range(count)
            resolved += [f"{stem}_{suffix}" for suffix in suffixes] if count > 1 else [stem]
        return resolved

    def read_case(self, case: MatchedCase, notes: list[Note]) -> tuple[list[Scan], list[Scan]]:
        """The channels on the grid of the first, and as they are stored."""

        def take_pattern(index: int) -> tuple[list[Scan], list[Note]]:
            return self._cache.pop((id(case), index), None) or self._read_pattern(case, index)

        images = map_collecting_errors(take_pattern, range(len(self.patterns)))
        case_notes = [note for _, image_notes in images for note in image_notes]
        scans = [scan for image_scans, _ in images for scan in image_scans]
        try:
            aligned = align_channels(scans, case_notes.append, register=self.options.register)
        except UserError as error:
            raise UserError(f"{case.name}: {error}") from None
        notes += [f"{case.name}: {note}" for note in case_notes]
        return aligned, scans

    def _read_pattern(self, case: MatchedCase, index: int) -> tuple[list[Scan], list[Note]]:
        text, selector = self.patterns[index].text, self.options.series[index] if self.options.series else None
        if not (files := case.files[self.patterns[index]]):
            raise UserError(f"{case.name} ('{text}'): the file is missing")
        notes: list[Note] = []
        try:
            return self._read_image(files, color=self.color_modes[index], series=selector, on_note=notes.append), notes
        except UserError as error:
            directories = {str(file.directory.path) for file in files}
            if len(directories) == 1 or selector or not all(map(may_be_dicom, files)):
                raise
            listed = format_truncated_list(directories)
            raise UserError(
                f"{case.name}: '{text}' matches {len(directories)} directories ({listed}). {error}"
            ) from None

    def _detect_color_mode(self, pattern: PathPattern) -> ColorMode:
        rasters = (file for case in self.cases for file in case.files[pattern] if is_raster(file.name))
        return "rgb" if any(map(is_color_raster, rasters)) else "grey"

    def _count_channels(self, index: int) -> int:
        """The count of the first readable case. The writer reports any case with a different one."""
        for case in self.cases:
            with suppress(UserError):
                scans, _ = self._cache[id(case), index] = self._read_pattern(case, index)
                return len(scans)
        return 1

    def _get_default_name(self, index: int) -> str:
        """nnU-Net normalizes a channel named CT by its Hounsfield units."""
        if any(scans[0].modality == "CT" for key, (scans, _) in self._cache.items() if key[1] == index):
            return "CT"
        return f"image{index}" if self.patterns[1:] else "image"
