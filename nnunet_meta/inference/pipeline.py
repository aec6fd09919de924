"""Predicts cases from files. Reader and writer threads overlap with the network."""

import shutil
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.case_summary import CaseSummary, measure_volumes
from nnunet_meta.inference.confidence import ConfidenceMeter, compute_uncertainty
from nnunet_meta.inference.image_checks import check_image_file
from nnunet_meta.inference.input_conversion import DicomTarget, convert_case, needs_resampling
from nnunet_meta.inference.input_directory import InputCase
from nnunet_meta.inference.model import Model
from nnunet_meta.inference.output_directory import OutputDirectory
from nnunet_meta.inference.segmentation import Segmentation, write_probabilities
from nnunet_meta.inference.training_range import record_intensities
from nnunet_meta.io.errors import wrap_decode_errors
from nnunet_meta.nnunet_compat import get_inference_arguments
from nnunet_meta.outputs.staging import create_scratch_directory
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.logging import logger


class CaseMetadata(NamedTuple):
    """What is read with a case's images and needed to write its mask."""

    properties: JsonDict
    flags: list[str]
    provenance: dict[str, str]
    dicom_target: DicomTarget | None


@dataclass
class PredictionPipeline:
    model: Model
    output: OutputDirectory
    verbose: bool
    failed: dict[str, str] = field(default_factory=dict)

    def predict_cases(
        self, cases: Sequence[InputCase], reader_count: int, writer_count: int, *, progress_bar: bool
    ) -> None:
        """To bound memory, at most one volume is queued per thread."""
        pending_writes: deque[Future[None]] = deque()
        with ThreadPoolExecutor(reader_count) as reader_pool, ThreadPoolExecutor(writer_count) as writer_pool:
            inputs = reader_pool.map(self._read_case, cases, buffersize=reader_count)
            for case in tqdm(cases, unit="case", disable=None if progress_bar else True, leave=False):
                if (preprocessed := next(inputs)) is None:
                    continue
                while len(pending_writes) > writer_count:
                    pending_writes.popleft().result()
                with self._record_failure(case):
                    pending_writes.append(writer_pool.submit(self._predict_case(case, *preprocessed)))
                del preprocessed
            for future in pending_writes:
                future.result()

    def _predict_case(self, case: InputCase, data: Tensor, metadata: CaseMetadata) -> Callable[[], None]:
        """Return the function that writes the case."""
        start, meter = time.monotonic(), ConfidenceMeter(self.model.label_manager, self.model.device)
        needs_probabilities = self.output.save_probabilities or self.output.save_uncertainty
        get_segmentation = self.model.segment(data, metadata.properties, meter, with_probabilities=needs_probabilities)
        if self.verbose:
            logger.info("%s: %s in %.2f s", case.name, tuple(data.shape), time.monotonic() - start)
        return partial(self._write_case, case, get_segmentation, meter.compute_confidence(), metadata)

    @contextmanager
    def _record_failure(self, case: InputCase) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.failed[case.name] = str(error)

    def _read_case(self, case: InputCase) -> tuple[Tensor, CaseMetadata] | None:
        with self._record_failure(case):
            if case.error:
                raise UserError(case.error)
            # Hashed first, so that an image that changes meanwhile counts as changed.
            provenance = self.output.compute_provenance(case)
            if case.needs_conversion or needs_resampling(case, self.model.files):
                return self._read_converted_case(case, provenance)
            try:
                data, properties, flags = self._preprocess_case(case)
            except UserError:
                # nnU-Net's readers refuse some valid files, such as NIfTI-2.
                with suppress(UserError):
                    return self._read_converted_case(case, provenance)
                raise
            return data, CaseMetadata(properties, flags, provenance, None)
        return None

    def _read_converted_case(self, case: InputCase, provenance: dict[str, str]) -> tuple[Tensor, CaseMetadata]:
        with create_scratch_directory(self.output.get_mask_path(case)) as directory:
            converted, target = convert_case(case, self.output, directory)
            data, properties, flags = self._preprocess_case(converted)
        return data, CaseMetadata(properties, flags, provenance, target)

    def _preprocess_case(self, case: InputCase) -> tuple[Tensor, JsonDict, list[str]]:
        model = self.model
        intensities = record_intensities(preprocessor := model.create_preprocessor())
        input_files = self.output.list_input_files(case)
        mask_path = str(input_files[-1]) if self.output.previous_stage else None
        for file in input_files:
            check_image_file(file, model.plans_manager.image_reader_writer_class())
        try:
            with wrap_decode_errors(case.files[0], "an image that this model can use"):
                data, mask, properties = preprocessor.run_case(
                    list(map(str, case.files)),
                    mask_path,
                    *model.preprocessing_arguments,
                    **get_inference_arguments(preprocessor.run_case),
                )
        except UserError:
            self._check_channels(case)
            raise
        if len(data) != len(model.files.channel_names):
            self._check_channels(case)
        data = model.build_network_input(data, mask)
        return data, properties, model.check_training_range(case.name, properties, intensities)

    def _check_channels(self, case: InputCase) -> None:
        """nnU-Net's errors name neither the file nor the cause."""
        reader, names = self.model.plans_manager.image_reader_writer_class(), self.model.files.channel_names
        count, grids = 0, {}
        for file in self.output.list_input_files(case):
            with wrap_decode_errors(file, "an image"):
                voxels, properties = reader.read_images([str(file)])
            count += len(voxels) * (file in case.files)
            grids[voxels.shape[1:], tuple(map(float, properties["spacing"]))] = file.name
        if count != len(names):
            raise UserError(f"The case has {count} channel(s); the model needs {len(names)}: {', '.join(names)}.")
        if len(grids) > 1:
            details = "; ".join(f"{name} has size {size} and spacing {steps}" for (size, steps), name in grids.items())
            raise UserError(f"The case's files differ: {details}. Resample them to one grid.")

    def _write_case(
        self, case: InputCase, get_segmentation: Callable[[], Segmentation], confidence: float, metadata: CaseMetadata
    ) -> None:
        model, output, properties = self.model, self.output, metadata.properties
        with self._record_failure(case):
            mask, probabilities = get_segmentation()
            volumes = measure_volumes(mask, properties["spacing"], model.files.foreground_regions)
            with output.stage_case(case, metadata.provenance, CaseSummary(confidence, metadata.flags, volumes)) as path:
                if output.save_probabilities:
                    write_probabilities(probabilities, path.parent, case.name, properties)
                if output.save_uncertainty:
                    uncertainty = compute_uncertainty(probabilities, model.label_manager)
                    self._write_image(uncertainty, path.parent / output.get_uncertainty_name(case), properties)
                if metadata.dicom_target is None:
                    self._write_image(mask, path, properties)
                    return
                # Only nnU-Net's writer undoes its reader's reorientation.
                native_mask = path.parent / "native" / f"mask{model.files.file_ending}"
                self._write_image(mask, native_mask, properties)
                with wrap_decode_errors(case.files[0], "a series that a DICOM object can reference"):
                    metadata.dicom_target.write_mask(native_mask, path, model.files)
                shutil.rmtree(native_mask.parent)

    def _write_image(self, voxels: NDArray[Any], path: Path, properties: JsonDict) -> None:
        path.parent.mkdir(exist_ok=True)
        self.model.plans_manager.image_reader_writer_class().write_seg(voxels, str(path), properties)
