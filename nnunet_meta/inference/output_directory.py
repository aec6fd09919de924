"""The output directory of `predict`. A mask appears atomically, after the other files of its case."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import starmap
from pathlib import Path

from filelock import FileLock

from nnunet_meta.data.model_directory import DATASET_FILE, PLANS_FILE
from nnunet_meta.evaluation.tables import write_csv
from nnunet_meta.exceptions import UserError, format_truncated_list
from nnunet_meta.inference.case_summary import TABLE_FILE, CaseSummary, build_table_row, read_summary
from nnunet_meta.inference.input_directory import InputCase
from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.inference.provenance import (
    ARGUMENTS_FILE,
    SETTINGS_FORMAT,
    SETTINGS_KEY,
    find_masks_of_other_models,
    hash_checkpoints,
    read_prediction_settings,
)
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.io.source_tree import SourceTree
from nnunet_meta.nnunet_compat import PROPERTIES_SUFFIXES, find_properties
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.manifest import Manifest, hash_file, hash_json, record_outputs
from nnunet_meta.outputs.staging import commit_entries, remove_scratch_directories, stage_files
from nnunet_meta.utils.filesystem import JsonDict, read_json, write_json
from nnunet_meta.utils.logging import logger

COMMAND = "predict"
NATIVE_FORMAT, SEG_FORMAT, RTSTRUCT_FORMAT = OUTPUT_FORMATS = "native", "dicom-seg", "rtstruct"
# A subdirectory, because other commands read every image beside the masks as a mask.
UNCERTAINTY_DIRECTORY = "uncertainty"


@dataclass(frozen=True)
class OutputDirectory:
    path: Path
    model: ModelFiles
    settings: JsonDict
    """The options that affect the masks, besides the plans and the weights."""
    previous_stage: Path | None
    part_id: int
    save_probabilities: bool
    save_uncertainty: bool

    def select_pending_cases(
        self, input_directory: Path, cases: list[InputCase], *, is_continued: bool, overwrite: bool
    ) -> list[InputCase]:
        """The cases to predict. Raises if that would replace files or mix models without permission."""
        if is_continued:
            cases = [case for case in cases if not self._has_current_nnunet_prediction(case)]
        valid_cases = [case for case in cases if not case.error]
        self._check_ownership(input_directory, valid_cases, is_continued=is_continued)
        if overwrite:
            return cases
        self._check_is_same_model()
        if is_continued:
            return [case for case in cases if not self._has_current_prediction(case)]
        if existing := [path.name for case in valid_cases for path in self.list_output_files(case) if path.exists()]:
            raise UserError(
                f"{self.path} already contains {format_truncated_list(existing, 3)}. "
                "Add --continue_prediction to keep these files, or --overwrite to replace them."
            )
        return cases

    def get_mask_path(self, case: InputCase) -> Path:
        return self.path / (case.name + self._mask_suffix)

    def get_uncertainty_name(self, case: InputCase) -> str:
        return f"{UNCERTAINTY_DIRECTORY}/{case.name}{self.model.file_ending}"

    def list_output_files(self, case: InputCase) -> list[Path]:
        return [self.path / name for name in self._list_output_names(case)]

    def _list_output_names(self, case: InputCase) -> list[str]:
        return [*(case.name + suffix for suffix in self._suffixes), self.get_uncertainty_name(case)]

    def _list_masks(self) -> list[Path]:
        return sorted(self.path.glob(f"[!.]*{self._mask_suffix}"))

    def list_input_files(self, case: InputCase) -> list[Path]:
        if self.previous_stage is None:
            return case.files
        return [*case.files, self.previous_stage / (case.name + self.model.file_ending)]

    @property
    def table_path(self) -> Path:
        return self.path / TABLE_FILE

    @property
    def format(self) -> str:
        return self.settings.get("output_format", NATIVE_FORMAT)

    @property
    def _mask_suffix(self) -> str:
        return self.model.file_ending if self.format == NATIVE_FORMAT else ".dcm"

    @property
    def _suffixes(self) -> tuple[str, ...]:
        return self._mask_suffix, ".npz", *PROPERTIES_SUFFIXES

    @cached_property
    def _model_documents(self) -> JsonDict:
        return {PLANS_FILE: self.model.plans, DATASET_FILE: self.model.dataset_json}

    @cached_property
    def _checkpoint_digests(self) -> dict[str, str]:
        return hash_checkpoints(self.model.checkpoints.values())

    @cached_property
    def _model_digest(self) -> str:
        return hash_json([self.settings, self._checkpoint_digests, self._model_documents])

    @cached_property
    def _manifest(self) -> Manifest:
        return Manifest(self.path)

    @cached_property
    def _nnunet_start_ns(self) -> int | None:
        """When `nnUNetv2_predict` last started here with this model's plans, if it did."""
        if stored := read_prediction_settings(self.path):
            return stored.get("stock_start_ns") if stored.get("model_digest") == self._model_digest else None
        paths = {self.path / name: content for name, content in self._model_documents.items()}
        is_same_model = all(path.is_file() and read_json(path) == content for path, content in paths.items())
        arguments = self.path / ARGUMENTS_FILE
        return arguments.stat().st_mtime_ns if is_same_model and arguments.is_file() else None

    def _has_current_nnunet_prediction(self, case: InputCase) -> bool:
        """nnU-Net records no digests, so its mask must be newer than its start, the weights and the images."""
        mask, sources = self.get_mask_path(case), [*self.model.checkpoints.values(), *self.list_input_files(case)]
        if self._nnunet_start_ns is None or case.error or not all(map(Path.is_file, [mask, *sources])):
            return False
        changed_ns = max(self._nnunet_start_ns, *(path.stat().st_mtime_ns for path in sources))
        return self._is_complete(case) and not self._manifest.has_name(mask) and mask.stat().st_mtime_ns >= changed_ns

    def _is_complete(self, case: InputCase) -> bool:
        if self.save_uncertainty and not (self.path / self.get_uncertainty_name(case)).is_file():
            return False
        has_probabilities = (self.path / f"{case.name}.npz").is_file()
        return not self.save_probabilities or (has_probabilities and find_properties(self.path, case.name) is not None)

    def _check_ownership(self, input_directory: Path, cases: Sequence[InputCase], *, is_continued: bool) -> None:
        """Applies with every option, as `--continue_prediction` must not adopt the user's masks either."""
        metadata_names = [ARGUMENTS_FILE, *self._model_documents]
        continues_nnunet = is_continued and self._nnunet_start_ns is not None
        # Read after the guard has listed the files, as another part may be writing them.
        get_format = cache(lambda: read_prediction_settings(self.path).get("format"))
        guard = OutputGuard(
            COMMAND,
            [input_directory, self.previous_stage, self.model.path, *(file for case in cases for file in case.files)],
            overwrite=True,
            is_own=lambda path: (
                get_format() == 1 or (path.name in metadata_names and (continues_nnunet or get_format() is not None))
            ),
        )
        case_names = [name for case in cases for name in self._list_output_names(case)]
        guard.check_directory(self.path, [*case_names, *metadata_names])
        if self.save_uncertainty:
            guard.check_directory(self.path / UNCERTAINTY_DIRECTORY, [])
        if self.table_path.exists(follow_symlinks=False):
            with self._create_table_lock():
                OutputGuard(COMMAND, [], overwrite=True).check_file(self.table_path)

    def _create_table_lock(self) -> FileLock:
        """All parts write the one table, and each reads all masks for it."""
        return FileLock(self.path / f".{TABLE_FILE}.lock")

    def _check_is_same_model(self) -> None:
        """Other commands assume that the masks in one directory come from one model."""
        if not (stored := read_prediction_settings(self.path)):
            return
        fix = "Choose another directory with -o, or add --overwrite."
        for name, content in self._model_documents.items():
            if (path := self.path / name).exists() and read_json(path) != content:
                raise UserError(f"{path} was written for a different model. {fix}")
        if "weights" not in stored:
            raise UserError(f"{self.path} was predicted by nnunet-meta 0.1.0, which did not record the weights. {fix}")
        if changed := [f"{key} {stored.get(key)}" for key, value in self.settings.items() if stored.get(key) != value]:
            raise UserError(f"{self.path} was predicted with {', '.join(changed)}. {fix}")
        if stored["weights"] != self._checkpoint_digests:
            raise UserError(f"{self.path} was predicted with other weights than {self.model.path} has now. {fix}")
        if stored["model_digest"] != self._model_digest:
            raise UserError(f"{self.path} was predicted with an option that this command lacks. {fix}")

    def compute_provenance(self, case: InputCase) -> dict[str, str]:
        # nnU-Net reads the spacing of a TIFF volume from this file.
        sidecar = case.files[0].with_name(f"{case.name}.json")
        paths, digests = self.list_input_files(case) + [sidecar] * sidecar.is_file(), []
        if case.files[0].is_dir():
            # The output directory may be inside the study.
            files, output = SourceTree(case.files[0].resolve()).iterate_files(), self.path.resolve()
            paths += [file.path for file in files if file.member is None and output not in file.path.parents]
        for path in paths:
            with wrap_decode_errors(path, "an image"):
                digests.append(hash_file(path))
        return {"model": self._model_digest, "inputs": hash_json(digests)}

    def _has_current_prediction(self, case: InputCase) -> bool:
        """Whether this model wrote the case's files from the images as they are now."""
        entries = self._manifest.find_entries(self.get_mask_path(case))
        if entries and not case.error and self._is_complete(case):
            # The pipeline reports an unreadable image as a failed case.
            with suppress(UserError):
                return self.compute_provenance(case) in [entry.provenance for entry in entries]
        return False

    def start_prediction(self, cases: Sequence[InputCase], pending: Sequence[InputCase], arguments: JsonDict) -> None:
        """Deletes the files of the `pending` cases first, so that an interrupted command leaves no outdated mask."""
        with self._create_table_lock():
            self.table_path.unlink(missing_ok=True)
            paths = (path for case in pending if not case.error for path in self.list_output_files(case))
            for path in filter(Path.exists, paths):
                path.unlink()
        if read_prediction_settings(self.path).get("format") == 1:
            # The arguments file is about to lose the format that identifies these as outputs.
            earlier = [path for path in self.path.iterdir() if path.name.endswith(self._suffixes) and path.is_file()]
            record_outputs(COMMAND, self.path, self.path, paths=earlier, shard=self.part_id)
        digests = {
            "weights": self._checkpoint_digests,
            "model_digest": self._model_digest,
            "stock_start_ns": self._nnunet_start_ns,
        }
        stored = arguments | {SETTINGS_KEY: {"format": SETTINGS_FORMAT, **self.settings, **digests}}
        for name, content in {ARGUMENTS_FILE: stored, **self._model_documents}.items():
            write_json(self.path / name, content)
        for case in cases:
            remove_scratch_directories(self.get_mask_path(case))

    def warn_about_other_models(self, cases: Sequence[InputCase]) -> None:
        """Names the masks of other models that remain beside those of `cases`."""
        masks = set(self._list_masks()).difference(map(self.get_mask_path, cases))
        if others := find_masks_of_other_models(self.path, masks):
            names = format_truncated_list((mask.name for mask in others), 3)
            logger.warning("%s keeps %s from another model, as -i has no images for them.", self.path, names)

    @contextmanager
    def stage_case(self, case: InputCase, provenance: dict[str, str], summary: CaseSummary) -> Iterator[Path]:
        """Yield the path for the mask. The case's other files go in the same directory."""
        with stage_files(self.get_mask_path(case)) as directory:
            yield directory / self.get_mask_path(case).name
            details = summary.to_manifest_details()
            record_outputs(COMMAND, directory, self.path, provenance=provenance, details=details, shard=self.part_id)
            if (staged := directory / UNCERTAINTY_DIRECTORY).is_dir():
                commit_entries(staged.iterdir(), self.path / UNCERTAINTY_DIRECTORY)
                staged.rmdir()

    def write_table(self) -> dict[str, CaseSummary | None]:
        """Write a row for every mask, also of earlier commands and other parts. Returns the summaries by case."""
        with self._create_table_lock():
            # Listed first, because a mask's manifest entry precedes it.
            masks, manifest = self._list_masks(), Manifest(self.path)
            summaries = {mask.name.removesuffix(self._mask_suffix): read_summary(manifest, mask) for mask in masks}
            if summaries:
                with stage_files(self.table_path) as directory:
                    write_csv(directory / TABLE_FILE, list(starmap(build_table_row, summaries.items())))
                    record_outputs(COMMAND, directory, self.path, shard=self.part_id)
        return summaries
