"""A user's images and masks, paired by path patterns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from nnunet_meta.data.input_options import InputOptions
from nnunet_meta.data.patients import Patients, read_groups
from nnunet_meta.data.source import Case, Note, Scan, Source
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.errors import collect_errors
from nnunet_meta.io.formats import split_format
from nnunet_meta.io.source_tree import SourceFile, SourceTree

from ..subsets import TEST, TRAINING, infer_subsets
from .channels import ChannelReader
from .masks import MaskReader
from .patterns import MatchedCase, PathPattern, match_cases

type Strings = Sequence[str] | str


@dataclass(frozen=True)
class PairsConfig:
    name: str
    images: Sequence[str]
    masks: str | None
    channels: Sequence[str] = ()
    labels: Sequence[str] = ()
    colors: Sequence[str] = ()
    groups: str | None = None
    apply_exif: bool = True
    input_options: InputOptions = field(default_factory=InputOptions)
    reference: str = ""
    licence: str = ""


def read_source(
    path: Path,
    *,
    images: Strings = (),
    masks: str | None = None,
    channels: Strings = (),
    labels: Strings = (),
    colour: Strings = (),
    groups: Path | str | None = None,
    series: Strings = (),
    register: bool = False,
    fill_gaps: bool = False,
    with_masks: bool = True,
) -> Source:
    if not images:
        raise UserError("'pairs' needs patterns, as in --images 'scans/{case}.png' --masks 'masks/{case}.png'.")
    images, channels, labels, colour, series = (
        [it] if isinstance(it, str) else it for it in (images, channels, labels, colour, series)
    )
    config = PairsConfig("Pairs", images, masks, channels, labels, colour, None if groups is None else str(groups))
    options = InputOptions(series, resample=len(series or images) > 1, register=register, fill_gaps=fill_gaps)
    return read_pairs(replace(config, input_options=options), path, with_masks=with_masks, requires_masks=with_masks)


def read_pairs(config: PairsConfig, path: Path, *, with_masks: bool, requires_masks: bool = False) -> Source:
    """With `requires_masks`, a mask pattern that matches no file is an error."""
    tree = SourceTree(path)
    images, masks = [*map(PathPattern, config.images)], PathPattern(config.masks) if config.masks else None
    matched, unmatched = match_cases(tree, images, masks)
    for pattern in [*images, *([masks] if masks and requires_masks else [])]:
        if not any(case.files[pattern] for case in matched):
            hints = (f"Compare it with paths such as {'/'.join(it.directory.parts)}/{it.name}." for it in unmatched)
            raise tree.build_not_found_error(f"file that matches '{pattern.text}'", next(hints, "Check the path."))

    cases = [case for case in matched if any(case.files[pattern] for pattern in images)]
    first_files = {case.name: next(file for pattern in images for file in case.files[pattern]) for case in cases}
    subsets = infer_subsets({name: file.directory.parts for name, file in first_files.items()})
    labeled_subsets = set()
    if masks and with_masks:
        labeled_subsets = {subsets[case.name] for case in cases if case.files[masks]}
        labeled_subsets |= {TRAINING} if labeled_subsets else set()
        orphans = [case for case in matched if not any(case.files[pattern] for pattern in images)]
        tree.errors += [f"{case.files[masks][0]}: a mask without an image" for case in orphans]
    channels = ChannelReader(images, cases, config.colors, apply_exif=config.apply_exif, options=config.input_options)
    mask_reader = MaskReader(masks if with_masks else None, cases, config.labels, apply_exif=config.apply_exif)
    loader = _CaseLoader(channels, mask_reader, _resolve_patients(cases, first_files, config.groups))
    notes = [*mask_reader.notes]
    if unmatched:
        examples = format_truncated_list(map(str, unmatched[:2]))
        notes.append(f"{len(unmatched)} images match no pattern, such as {examples}")
    if test_count := list(subsets.values()).count(TEST):
        notes.append(f"{test_count} cases are in directories named as a test set, and remain test cases")
    return Source(
        name=config.name,
        channel_names=channels.resolve_names(config.channels),
        labels=mask_reader.labels.labels_by_name,
        loaders=[
            partial(loader.load_case, case, subsets[case.name], has_mask=subsets[case.name] in labeled_subsets)
            for case in cases
        ],
        reference=config.reference,
        licence=config.licence,
        problems=tree.errors,
        notes=notes,
        input_options=config.input_options,
        settled={} if config.colors else {"colour": channels.color_modes},
    )


def _resolve_patients(cases: Sequence[MatchedCase], files: dict[str, SourceFile], groups: str | None) -> Patients:
    if groups is None:
        return {case.name: case.fields["patient"].casefold() for case in cases if "patient" in case.fields}
    # A table may name a case by its file name, if that is unique.
    cases_by_alias = defaultdict(set)
    for case in cases:
        file_name = files[case.name].name
        for alias in (file_name, split_format(file_name)[0], case.fields.get("case", case.name)):
            cases_by_alias[alias].add(case.name)
    aliases = {alias: names.pop() for alias, names in cases_by_alias.items() if len(names) == 1}
    return read_groups(groups, [case.name for case in cases], aliases)


@dataclass(frozen=True)
class _CaseLoader:
    channels: ChannelReader
    masks: MaskReader
    patients: Patients

    def load_case(self, case: MatchedCase, subset: str, *, has_mask: bool) -> Iterator[Case | Note]:
        notes: list[Note] = []
        errors: list[str] = []
        channels, stored, mask = list[Scan](), list[Scan](), None
        with collect_errors(errors):
            channels, stored = self.channels.read_case(case, notes)
        with collect_errors(errors):
            if has_mask:
                mask = self.masks.read_case(case, stored, notes, is_registered=self.channels.options.register)
        if errors:
            raise UserError("\n".join(errors))
        yield from notes
        stratum = case.fields.get("class", "").casefold()
        details = {"class": stratum} if stratum else {}
        yield Case(case.name, self.patients.get(case.name), channels, mask, stratum, subset == TEST, details=details)
