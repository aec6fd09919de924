"""BraTS 2017 to 2021, 2023, and the gliomas of 2024. The edition is detected from the case names."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from nnunet_meta.data.brats_editions import (
    CASE_NAME,
    CAVITY,
    POST_TREATMENT_REGIONS,
    POST_TREATMENT_YEAR,
    REGIONS,
    get_label_mapping,
    parse_year,
)
from nnunet_meta.data.clinical import GRADES, UNMATCHED_ROWS_NOTE, read_clinical_table
from nnunet_meta.data.source import Case, Note, Scan, Source
from nnunet_meta.exceptions import UserError, build_unknown_name_error, format_truncated_list
from nnunet_meta.io.errors import collect_errors, map_collecting_errors
from nnunet_meta.io.formats import ImageFormat, split_format
from nnunet_meta.io.masks import remap_labels
from nnunet_meta.io.reader import read_single_channel
from nnunet_meta.io.source_tree import SourceDirectory, SourceFile, SourceTree, get_unique_file
from nnunet_meta.io.table import MAX_TABLE_BYTES, parse_table
from nnunet_meta.utils.filesystem import JsonDict

CHANNELS = {"t1": "T1", "t1ce": "T1ce", "t2": "T2", "flair": "FLAIR"}
MASK = "seg"
# The names of 2023, and that of one misnamed mask in a popular copy of 2020.
_SYNONYMS = {"t1n": "t1", "t1c": "t1ce", "t2w": "t2", "t2f": "flair", "segm": MASK}
_CLINICAL_VARIABLES = {"grade", "age", "survival", "status", "resection"}
_EDITION_HINT = ". Of BraTS 2024, only the gliomas are recognized: convert its other tasks with 'pairs'"
REFERENCE = (
    "Menze et al., doi 10.1109/TMI.2014.2377694; Bakas et al., doi 10.1038/sdata.2017.117; "
    "Bakas et al., arXiv:1811.02629; from 2021 on, Baid et al., arXiv:2107.02314"
)


@dataclass
class _CaseFiles:
    name: str
    year: int
    directory: SourceDirectory
    files: defaultdict[str, list[SourceFile]] = field(default_factory=lambda: defaultdict(list))
    details: JsonDict = field(default_factory=dict)

    @property
    def subset(self) -> tuple[str, ...]:
        """Identifies the part of the download, such as the validation data."""
        parts = (part for part in self.directory.parts if part.upper() not in GRADES and not CASE_NAME.fullmatch(part))
        return (*parts, *re.findall("validation|testing", self.name.lower()))


def read_source(
    path: Path,
    *,
    modality: str | None = None,
    whole_tumour: bool = False,
    grade: str | None = None,
    with_masks: bool = True,
) -> Source:
    roles = list(CHANNELS) if modality is None else [_SYNONYMS.get(modality.lower(), modality.lower())]
    if roles[0] not in CHANNELS:
        raise build_unknown_name_error("modality", str(modality), CHANNELS)
    if grade is not None and grade.upper() not in GRADES:
        raise build_unknown_name_error("grade", grade, GRADES)
    tree = SourceTree(path)
    cases, tables = _find_cases(tree)
    if not cases:
        raise tree.build_not_found_error("BraTS cases, with files such as BraTS2021_00000_t1.nii.gz")
    year, *other_years = sorted({case.year for case in cases})
    # A few visit numbers above 99 do not make a download of 2023 another edition.
    if (year, other_years) == (2023, [POST_TREATMENT_YEAR]) and 10 * sum(it.year > year for it in cases) < len(cases):
        other_years = []
    if other_years:
        raise UserError(f"{path} contains BraTS {year} and {other_years[0]}, which share patients. Pass one edition.")

    notes = []
    for table in tables:
        with collect_errors(tree.errors):
            notes += _read_table(table, year, {case.name: case.details for case in cases})
    if year <= 2020 and not any("survival" in table.name.lower() for table in tables):
        notes.append("no age or survival was found; they are read from a CSV file with 'survival' in its name")
    labeled_subsets = {case.subset for case in cases if case.files[MASK] and with_masks}
    if grade is not None:
        if ungraded := [case.name for case in cases if "grade" not in case.details]:
            notes.append(f"{format_truncated_list(ungraded)}: skipped, as their grade is unknown")
        if not (cases := [case for case in cases if case.details.get("grade") == grade.upper()]):
            hint = "Grades are read from the directories HGG and LGG, or from name_mapping.csv."
            raise tree.build_not_found_error(f"case of grade {grade.upper()}", hint)

    labels, regions = get_label_mapping(year), POST_TREATMENT_REGIONS if year == POST_TREATMENT_YEAR else REGIONS
    if whole_tumour:
        labels = {value: int(label != CAVITY) for value, label in labels.items()}
    loaders = []
    for case in cases:
        needs_mask = case.subset in labeled_subsets or (labeled_subsets and "training" in case.name.lower())
        loaders.append(partial(_load_case, case, roles, labels if needs_mask else None))
    return Source(
        name=f"BraTS{year}",
        channel_names=[CHANNELS[role] for role in roles],
        labels={"background": 0, **({"whole tumour": 1} if whole_tumour else regions)},
        loaders=loaders,
        reference=REFERENCE,
        licence="The terms of the BraTS challenge of that year",
        problems=tree.errors,
        notes=notes,
    )


def _find_cases(tree: SourceTree) -> tuple[list[_CaseFiles], list[SourceFile]]:
    """The cases, and the clinical tables."""
    cases: dict[str, _CaseFiles] = {}
    tables = []

    def register_case(name: re.Match[str], directory: SourceDirectory) -> _CaseFiles:
        case = cases.setdefault(name[0].casefold(), _CaseFiles(name[0], parse_year(name), directory))
        if grades := [part.upper() for part in directory.parts if part.upper() in GRADES]:
            case.details["grade"] = grades[-1]
        return case

    for directory in tree.iterate_directories():
        if directory_name := CASE_NAME.fullmatch(directory.parts[-1]):
            register_case(directory_name, directory)
        for file in directory.list_files():
            stem, image_format = split_format(file.name)
            *_, role = re.split("[_-]", stem.lower())
            role = _SYNONYMS.get(role, role)
            if image_format is ImageFormat.NIFTI and role in (*CHANNELS, MASK):
                if name := CASE_NAME.fullmatch(re.sub("[_-][^_-]+$", "", stem)) or directory_name:
                    register_case(name, directory).files[role].append(file)
                else:
                    tree.errors.append(f"{file}: not named like a BraTS case")
            elif re.fullmatch(r".*(survival|mapping).*\.(csv|tsv|txt)", file.name, re.I):
                tables.append(file)
    return sorted(cases.values(), key=lambda case: case.name), tables


def _read_table(file: SourceFile, year: int, details: dict[str, JsonDict]) -> list[Note]:
    """Adds to each case's `details`."""
    try:
        text = file.read_bytes(MAX_TABLE_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file}: not UTF-8 text. Save it again as UTF-8") from None
    names = {name[0].casefold(): name[0] for name in CASE_NAME.finditer(text) if parse_year(name) == year}
    if not names:
        return [f"{file}: ignored, as it names no case of BraTS {year}"]
    names |= {case.casefold(): case for case in details}
    variables, unmatched = read_clinical_table(parse_table(text, file, names), file, details, _CLINICAL_VARIABLES)
    notes = [f"{file}: {UNMATCHED_ROWS_NOTE}: {format_truncated_list(unmatched)}"] if unmatched else []
    if "survival" in file.name.lower() and "survival" not in variables:
        if not variables:
            raise UserError(f"{file}: has no heading such as Age, Survival or ResectionStatus")
        notes.append(f"{file}: has no Survival column")
    return notes


def _load_case(case: _CaseFiles, roles: list[str], labels: dict[int, int] | None) -> Case:
    hint = _EDITION_HINT if case.year == 2023 else ""

    def read_role(role: str) -> Scan:
        file = get_unique_file(case.files[role], f"{case.directory.path} ({role} of {case.name})")
        scan = read_single_channel(file)
        return remap_labels(scan, labels, file, hint) if labels and role == MASK else scan

    scans = map_collecting_errors(read_role, [*roles, MASK] if labels else roles)
    # The fourth part of a name is the visit number.
    patient = re.sub(r"^((?:[^_-]+[_-]){2}[^_-]+)[_-]\d+$", r"\1", case.name)
    mask = scans.pop() if labels else None
    return Case(case.name, patient, scans, mask, stratum=case.details.get("grade", ""), details=case.details)
