"""`convert --test-set`: adds a labelled cohort to a dataset, without the cases that overlap its training cases."""

from dataclasses import replace
from pathlib import Path

from nnunet_meta.data.conversion.adaptation import adapt_source, transcode_file
from nnunet_meta.data.conversion.case_writer import ConversionResult, WrittenCase, write_cases
from nnunet_meta.data.conversion.workflow import Conversion, find_existing_dataset, keeps_raster_spacing, log_summary
from nnunet_meta.data.conversion.writer import count_cases, write_record
from nnunet_meta.data.copies import build_copy_record
from nnunet_meta.data.dataset import Dataset, check_name
from nnunet_meta.data.external_test_set import LEFT_OUT_KEY, TRAINING_DIGESTS_KEY, ExternalTestSet
from nnunet_meta.data.grouping import find_leaked_cases
from nnunet_meta.data.patients import (
    COPIES_FILE,
    PATIENTS_FILE,
    merge_copies,
    normalize_id,
    read_named_patients,
    unify_patient_ids,
)
from nnunet_meta.data.raw_files import hash_training_cases
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.manifest import record_outputs
from nnunet_meta.outputs.staging import redirect_temporary_files, stage_directory
from nnunet_meta.preprocessing.copy_detection import find_copied_cases, summarize_images
from nnunet_meta.utils.filesystem import JsonDict, write_json
from nnunet_meta.utils.logging import logger
from nnunet_meta.utils.parallel import map_in_threads

COMMAND = "convert --test-set"
_COPY_CAUSE = "the training cases contain a copy of their patient's image"
_PATIENT_CAUSE = "their patient ID is that of a training case. If it denotes another person, add --new-patients"


def add_test_set(conversion: Conversion, dataset_id: int, name: str, *, has_new_patients: bool) -> ExternalTestSet:
    """Atomic, and writes only the set's own directory."""
    dataset = find_existing_dataset(dataset_id, "With --test-set, -d names the one to add it to")
    test_set, dataset_json = ExternalTestSet(dataset.name, check_name(name)), dataset.read_dataset_json()
    directory, suffix = test_set.raw, dataset_json["file_ending"]
    guard = OutputGuard(COMMAND, conversion.inputs, conversion.overwrite, option="--test-set")
    guard.check_replaced_directory(directory)
    training_digests = hash_training_cases(dataset)

    def transcode_case(written: WrittenCase) -> WrittenCase:
        *image_paths, mask_path = (transcode_file(path, suffix) for path in written.paths)
        return replace(written, image_paths=image_paths, mask_path=mask_path)

    with (
        redirect_temporary_files(directory.with_name(f"{directory.name}~extracted")),
        stage_directory(directory, [directory] if directory.is_dir() else []) as staged,
    ):
        source, provenance = conversion.read_for_dataset(dataset, with_masks=True)
        source, subdirectories = adapt_source(source, dataset), (staged / "imagesTs", staged / "labelsTs")
        for subdirectory in subdirectories:
            subdirectory.mkdir()
        result = write_cases(
            source, *subdirectories, skip_bad=conversion.skip_bad, keep_raster_spacing=keeps_raster_spacing(dataset)
        )
        result.cases = map_in_threads(transcode_case, result.cases, "case")
        write_json(staged / "dataset.json", {key: value for key, value in dataset_json.items() if key != "dataset"})
        overlap = _remove_overlap(dataset, result, staged, has_new_patients)
        fields = {TRAINING_DIGESTS_KEY: training_digests, "sets": {f"test set {name}": count_cases(result.cases)}}
        write_record(source, result, staged, provenance | overlap | fields)
        record_outputs(COMMAND, staged, staged)
    log_summary(directory)
    logger.info("'run' scores this set. For a finished run: nnunet-meta report -d %d", dataset.id)
    return test_set


def _remove_overlap(dataset: Dataset, result: ConversionResult, directory: Path, has_new_patients: bool) -> JsonDict:
    """Discards the cases that would leak, and writes the patients and copies of the rest. Returns record fields."""
    cases = {written.case.name: written for written in result.cases}
    named = unify_patient_ids({name: it.case.patient for name, it in cases.items() if it.case.patient})
    patients = {name: named.get(name, name) for name in cases} if named else None
    training_cases = dataset.list_training_cases()
    logger.info("Looking for copies among the images of %d training cases", len(training_cases))
    summaries = summarize_images(dataset, cases, {name: written.image_paths for name, written in cases.items()})
    copied, copies = find_copied_cases(dataset, training_cases, summaries)
    merged = merge_copies(patients, copies)

    dataset_patients = {} if has_new_patients else read_named_patients(dataset) or {}
    training_ids = {normalize_id(dataset_patients[case]) for case in training_cases if case in dataset_patients}
    shared = [name for name, patient in named.items() if normalize_id(patient) in training_ids]
    leaked = find_leaked_cases(cases, copied + shared, merged)
    by_cause = {_COPY_CAUSE: (with_copy := find_leaked_cases(cases, copied, merged))}
    by_cause[_PATIENT_CAUSE] = sorted(set(leaked).difference(with_copy))
    notes = [f"{format_truncated_list(names)}: left out, as {cause}" for cause, names in by_cause.items() if names]
    if len(leaked) == len(cases):
        raise UserError("\n  ".join([f"Nothing was converted. Every case overlaps {dataset.name}:", *notes]))
    result.notes[:0] = notes
    result.discard_cases([cases[name] for name in leaked])

    copies = [group for group in copies if group[0] not in leaked]
    write_json(directory / COPIES_FILE, build_copy_record(copies, {}))
    if patients:
        write_json(directory / PATIENTS_FILE, {name: patients[name] for name in sorted(cases.keys() - leaked)})
    return {LEFT_OUT_KEY: leaked, "copies": copies}
