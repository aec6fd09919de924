"""Maps cases to patients, from stored files, a table or a regular expression."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.io.table import WORKBOOK_SUFFIXES, Table, is_blank, read_table
from nnunet_meta.utils.filesystem import JsonDict, check_format_version, read_json

# Separate from dataset.json, which is copied into every exported model.
PATIENTS_FILE = "nnunet_meta_patients.json"
COPIES_FILE, COPIES_FORMAT = "nnunet_meta_copies.json", 1
# Starts the ID of a group of copies whose patient is unknown. Stored searches hold such IDs.
COPY_GROUP_PREFIX = "copies of "

Patients = Mapping[str, str]
type CopyGroups = list[list[str]]
_PATIENT_HEADING = re.compile(
    r"(pat|patient|subj?|subject|participant|person|group|pid|mrn)[\s_-]*(id|name|no|number)?", re.I
)


def read_patients(dataset: Dataset) -> Patients | None:
    """Each stored group of copies counts as one patient."""
    return merge_copies(read_named_patients(dataset), read_copies(dataset))


def read_copies(dataset: Dataset | None) -> CopyGroups:
    return record["groups"] if dataset and (record := read_copy_record(dataset)) else []


def read_named_patients(dataset: Dataset) -> Patients | None:
    path = dataset.find_file(PATIENTS_FILE)
    return unify_patient_ids(read_json(path)) if path else None


def read_copy_record(dataset: Dataset) -> JsonDict | None:
    if (path := dataset.find_file(COPIES_FILE)) is None:
        return None
    record = read_json(path)
    check_format_version(record.get("format"), COPIES_FORMAT, path)
    return record


def are_patients_named(patient_ids: Iterable[str] | None) -> bool:
    """False if there are no IDs, or only those that `merge_copies` gave to cases of unknown patients."""
    return patient_ids is not None and not any(patient.startswith(COPY_GROUP_PREFIX) for patient in patient_ids)


def has_named_patients(patients: Patients | None) -> bool:
    return are_patients_named(patients.values() if patients else None)


def merge_copies(patients: Patients | None, copies: CopyGroups) -> dict[str, str] | None:
    """Patients who share an image get one ID. Without `patients`, only the cases in `copies` get an ID."""
    if patients is None:
        return {case: COPY_GROUP_PREFIX + group[0] for group in copies for case in group} or None
    merged = merge_overlapping([patients[case] for case in group if case in patients] for group in copies)
    first_ids = {patient: group[0] for group in merged for patient in group}
    return {case: first_ids.get(patient, patient) for case, patient in patients.items()}


def merge_overlapping[Member: str | int](groups: Iterable[Collection[Member]]) -> list[list[Member]]:
    """The sorted unions of the groups that share a member, without those of a single member."""
    union_by_member: dict[Member, list[Member]] = {}
    for group in filter(None, groups):
        unions = {id(union): union for member in group for union in [union_by_member.setdefault(member, [member])]}
        *smaller, largest = sorted(unions.values(), key=len)
        for union in smaller:
            largest += union
            union_by_member |= dict.fromkeys(union, largest)
    unions = {id(union): union for union in union_by_member.values()}
    return sorted(sorted(union) for union in unions.values() if len(union) > 1)


def unify_patient_ids(patients: Patients) -> dict[str, str]:
    """Keeps the first spelling of each ID. Two spellings could put one patient on both sides of a split."""
    spellings: dict[str, str] = {}
    return {case: spellings.setdefault(normalize_id(str(it)), str(it)) for case, it in patients.items()}


def normalize_id(patient: str) -> str:
    """Spreadsheets drop leading zeros and add decimals: 007, 7 and 7.0 are equal, as are P007 and p7."""
    text = unicodedata.normalize("NFKC", patient).casefold().strip().rstrip(".\0")
    text = re.sub(r"^(\d+)[.,]0{1,2}$|^(\d+)\.0+$", r"\1\2", text)
    # Zeros after a decimal separator are significant: 1.01 is not 1.1.
    return re.sub(r"(?<!\d)(?<!\d[.,])0+(?=\d)", "", text)


def is_table_path(groups: str) -> bool:
    path = Path(groups)
    return path.suffix.lower() in (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES) or (len(groups) < 255 and path.is_file())


def read_groups(groups: str, cases: Collection[str], aliases: Mapping[str, str] | None = None) -> Patients:
    """Each case's patient, from a table's path or a regular expression. A table may name cases by `aliases`."""
    if is_table_path(groups):
        cases_by_alias = {**(aliases or {}), **{case: case for case in cases}}
        patients, hint = _read_patient_table(Path(groups), cases_by_alias), "Add a row for each"
    else:
        patients, hint = _match_patients(groups, cases), "Pass a pattern that matches every case, or a table"
    if missing := [case for case in cases if not patients.get(case)]:
        raise UserError(f"--groups '{groups}' gives no patient for {format_truncated_list(missing)}. {hint}.")
    return unify_patient_ids(patients)


def _match_patients(pattern: str, cases: Collection[str]) -> Patients:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--groups '{pattern}' is neither a file nor a regular expression: {error}.") from None
    matches = {case: match for case in cases if (match := compiled.search(case))}
    return {case: "_".join(filter(None, match.groups() or [match[0]])) for case, match in matches.items()}


def _read_patient_table(path: Path, cases_by_alias: Mapping[str, str]) -> Patients:
    table = read_table(path, cases_by_alias)
    column = _find_patient_column(path, table)
    patients: dict[str, str] = {}
    for case, row in table.case_rows:
        patient = "" if is_blank(row[column]) else row[column]
        if normalize_id(patients.setdefault(case, patient)) != normalize_id(patient):
            raise UserError(f"{path} gives {case} two patients: '{patients[case]}' and '{patient}'. Keep one.")
    return patients


def _find_patient_column(path: Path, table: Table) -> int:
    header_rows, rows = table.header_rows, [row for _, row in table.case_rows]
    candidates = [i for i in range(len(rows[0])) if i != table.case_column]
    named = [i for i in candidates if any(_PATIENT_HEADING.fullmatch(row[i]) for row in header_rows)]
    # 'group' also names a study arm, so any other heading takes precedence.
    unambiguous = [i for i in named if not any(row[i].lower().startswith("group") for row in header_rows)]
    # A column with an unrelated heading, such as 'age', is never used.
    unnamed = [i for i in candidates if any(row[i] for row in rows) and not any(row[i] for row in header_rows)]
    columns = unambiguous or named or unnamed
    if len(columns) != 1:
        raise UserError(f"{path}: cannot determine which column has the patient. Name exactly one column 'patient'.")
    return columns[0]
