"""A trained model that stays in memory between predictions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import convert_labelmap_to_one_hot
from numpy.typing import NDArray
from torch import Tensor, nn

from nnunet_meta.data.reader_selection import PLAIN_VOLUME_READERS
from nnunet_meta.exceptions import UserError
from nnunet_meta.inference.case_summary import CaseSummary, measure_volumes
from nnunet_meta.inference.confidence import ConfidenceMeter, compute_uncertainty
from nnunet_meta.inference.image_checks import check_is_finite
from nnunet_meta.inference.loading import TrainedModel
from nnunet_meta.inference.mask_resampling import has_default_resampling, resample_mask
from nnunet_meta.inference.model_files import DEFAULT_STEP_SIZE, ModelFiles
from nnunet_meta.inference.model_input import Image, ModelInput, Prediction, build_model_input
from nnunet_meta.inference.optimization import optimize_for_inference
from nnunet_meta.inference.orientation import AligningPlansManager, OrientationRule
from nnunet_meta.inference.segmentation import Segmentation, convert_logits
from nnunet_meta.inference.sliding_window import SlidingWindow, concatenate_slabs
from nnunet_meta.inference.training_orientation import find_training_orientations
from nnunet_meta.inference.training_range import ChannelIntensities, TrainingRange, measure_intensities
from nnunet_meta.io.orientation import check_orientation
from nnunet_meta.nnunet_compat import FINAL_CHECKPOINT, get_inference_arguments
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.hardware import resolve_device
from nnunet_meta.utils.logging import logger

__all__ = ["Assessment", "Model"]


@dataclass(frozen=True)
class Assessment(CaseSummary):
    """A case's mask, with the values of its row in the table of `predict`.

    Args:
        confidence: From 0 to 1: the Dice that the model's own probabilities imply.
        flags: How the scan's spacing, size or intensities are far from the training data's.
        volumes: By label name and unit: `voxels`, and `ml` for a volume or `mm2` for a 2D image with a spacing.
        mask: As `Model.predict` returns it.
        uncertainty: If requested, the probability in percent that each voxel's label is wrong, in the form of `mask`.
    """

    mask: Prediction
    uncertainty: Prediction | None


class Model(TrainedModel):
    """Any nnU-Net v2 model, loaded for prediction. Use it from one thread at a time.

    Args:
        directory: The model directory, such as `nnUNetTrainer__nnUNetPlans__2d`.
        folds: The folds whose logits are averaged. None selects those that have `checkpoint`.
        checkpoint: The checkpoint's file name in each fold, with or without its suffix.
        device: `cpu`, `cuda` or `mps`. None selects the fastest available.
        step_size: The sliding window's stride as a fraction of the patch size, in (0, 1].
        mirroring: Whether to average over flipped inputs.
        on_device: Whether to accumulate tiles in GPU memory where they fit.
        training_orientation: A code such as `LPS`, for a reader that does not reorient. None detects it.

    Raises:
        UserError: If the model's files are incomplete or damaged, or an argument is invalid.
    """

    def __init__(
        self,
        directory: Path | str | ModelFiles,
        folds: Sequence[int | str] | None = None,
        *,
        checkpoint: str = FINAL_CHECKPOINT,
        device: str | None = None,
        step_size: float = DEFAULT_STEP_SIZE,
        mirroring: bool = True,
        on_device: bool = True,
        training_orientation: str | None = None,
    ) -> None:
        if not 0 < step_size <= 1:
            raise UserError(f"step_size must be in (0, 1]; got {step_size}.")
        self.device, self.on_device = torch.device(resolve_device(device)), on_device
        files = directory if isinstance(directory, ModelFiles) else ModelFiles.open(directory, folds, checkpoint)
        super().__init__(files)
        if self.configuration_manager.preprocessor_class is None:
            name = self.configuration_manager.preprocessor_name
            raise UserError(f"nnU-Net cannot find the preprocessor {name}, which {files.path} needs. Install it.")
        self.orientation_rule = self._build_orientation_rule(training_orientation)
        self.plans_manager = AligningPlansManager(files.plans, self.orientation_rule)
        self.training_range = TrainingRange.from_model(files)
        axes = self.mirror_axes if mirroring else ()
        self.window = SlidingWindow(self.configuration_manager, self.output_channel_count, axes, step_size, self.device)
        self.networks = [self._prepare_network(self.load_network(fold)) for fold in files.checkpoints]

    def _build_orientation_rule(self, code: str | None) -> OrientationRule:
        reader_name = self.files.plans["image_reader_writer"]
        if code is None:
            orientations = find_training_orientations(self.files, self.configuration_name)
        elif reader_name in PLAIN_VOLUME_READERS:
            orientations = [check_orientation(code, "--training-orientation")]
        else:
            raise UserError(f"--training-orientation has no effect on a model whose reader is {reader_name}. Omit it.")
        return OrientationRule(self.files.path, reader_name, self.plans_manager.transpose_forward[0], orientations)

    def _prepare_network(self, network: nn.Module) -> nn.Module:
        # A third-party network may call its layers in ways that the optimized ones do not support.
        is_supported = self.has_recipe or type(network).__module__.startswith("dynamic_network_architectures.")
        return optimize_for_inference(network, self.device) if is_supported else network.to(self.device)

    def predict(
        self,
        image: Image,
        spacing: Sequence[float] | None = None,
        *,
        previous_stage: Image | None = None,
        orientation: str | None = None,
        series: Sequence[str] | str | None = None,
    ) -> Prediction:
        """Segment one case, and log a warning if it is far from the training data.

        Args:
            image: A SimpleITK image, the path of an image file or a DICOM directory, a list of these in
                channel order, or an array of shape `([channel,] [z,] y, x)`.
            spacing: For an array, the voxel size along each spatial axis.
            previous_stage: For a cascade, the previous stage's mask, in any form of `image`.
            orientation: For a 3D array, its orientation, such as `LPS`. None means the network's.
            series: For one DICOM study, the description, modality or number of each channel's series. None means
                those of `convert --series`.

        Returns:
            The mask: an array for an array, else a SimpleITK image on the first channel's grid.

        Raises:
            UserError: If an input is unreadable, is not finite, or does not match the model's channels.
        """
        scan, data, properties, _ = self._preprocess(image, spacing, previous_stage, orientation, series)
        return scan.restore_result(self.segment(data, properties, with_probabilities=False)().mask)

    def probabilities(
        self,
        image: Image,
        spacing: Sequence[float] | None = None,
        *,
        previous_stage: Image | None = None,
        orientation: str | None = None,
        series: Sequence[str] | str | None = None,
    ) -> Prediction:
        """Compute the probability of each label or region.

        Args:
            image: As for `predict`.
            spacing: As for `predict`.
            previous_stage: As for `predict`.
            orientation: As for `predict`.
            series: As for `predict`.

        Returns:
            An array with the labels on its first axis for an array, else a SimpleITK vector image.

        Raises:
            UserError: As for `predict`.
        """
        scan, data, properties, _ = self._preprocess(image, spacing, previous_stage, orientation, series)
        return scan.restore_result(self.segment(data, properties, with_probabilities=True)().probabilities)

    def assess(
        self,
        image: Image,
        spacing: Sequence[float] | None = None,
        *,
        previous_stage: Image | None = None,
        orientation: str | None = None,
        series: Sequence[str] | str | None = None,
        with_uncertainty: bool = False,
    ) -> Assessment:
        """Segment one case, and estimate whether its mask needs a review.

        Args:
            image: As for `predict`.
            spacing: As for `predict`.
            previous_stage: As for `predict`.
            orientation: As for `predict`.
            series: As for `predict`.
            with_uncertainty: Whether to also compute each voxel's uncertainty.

        Returns:
            The mask, its confidence and volumes, and the scan's flags.

        Raises:
            UserError: As for `predict`.
        """
        scan, data, properties, flags = self._preprocess(image, spacing, previous_stage, orientation, series)
        meter, uncertainty = ConfidenceMeter(self.label_manager, self.device), None
        mask, probabilities = self.segment(data, properties, meter, with_probabilities=with_uncertainty)()
        if with_uncertainty:
            uncertainty = scan.restore_result(compute_uncertainty(probabilities, self.label_manager))
        volumes = measure_volumes(mask, scan.spacing, self.files.foreground_regions)
        return Assessment(meter.compute_confidence(), flags, volumes, scan.restore_result(mask), uncertainty)

    def _preprocess(
        self,
        image: Image,
        spacing: Sequence[float] | None,
        previous_stage: Image | None,
        orientation: str | None,
        series: Sequence[str] | str | None,
    ) -> tuple[ModelInput, Tensor, JsonDict, list[str]]:
        """The input, the network's input, its properties and its flags."""
        self.check_previous_stage(previous_stage is not None, "previous_stage")
        rule, mask = self.orientation_rule, None
        options = self.files.input_options
        if series is not None:
            options = replace(options, series=[series] if isinstance(series, str) else series)
        scan = build_model_input(
            rule,
            image,
            spacing,
            orientation,
            self.files.channel_names,
            options=options,
            is_in_pixels=self.files.is_in_pixels,
        )
        # Before preprocessing, because clipping and the brain mask can turn such values into finite ones.
        check_is_finite(scan.voxels, "image")
        if previous_stage is not None:
            mask = build_model_input(rule, previous_stage, spacing, orientation, ["mask"], scan.first_channel).voxels
            check_is_finite(mask, "previous_stage")
            if mask.shape[1:] != scan.voxels.shape[1:]:
                raise UserError(f"previous_stage has shape {mask.shape[1:]}; expected {scan.voxels.shape[1:]}.")
            mask = mask.astype(np.int16)
        preprocess = self.create_preprocessor().run_case_npy
        data, mask, properties = preprocess(
            scan.voxels,
            mask,
            {"spacing": scan.spacing},
            *self.preprocessing_arguments,
            **get_inference_arguments(preprocess),
        )
        flags = self.check_training_range("The image", properties, measure_intensities(scan.voxels))
        return scan, self.build_network_input(data, mask), properties, flags

    def check_training_range(
        self, subject: str, properties: JsonDict, intensities: Sequence[ChannelIntensities]
    ) -> list[str]:
        """Log and return a scan's flags. `properties` is the preprocessor's output."""
        shape = properties["shape_after_cropping_and_before_resampling"]
        shape = [shape[axis] for axis in self.plans_manager.transpose_backward]
        if flags := self.training_range.list_flags(properties["spacing"], shape, intensities):
            logger.warning("%s is far from the model's training data: %s.", subject, "; ".join(flags))
        return flags

    def check_previous_stage(self, has_masks: bool, option: str) -> None:
        if (stage := self.configuration_manager.previous_stage_name) and not has_masks:
            raise UserError(f"This cascade model refines the masks of {stage}. Predict those, and pass {option}.")
        if has_masks and not stage:
            raise UserError(f"{option} requires a cascade model. Omit it.")

    def create_preprocessor(self) -> Any:
        return self.configuration_manager.preprocessor_class(verbose=False)

    def build_network_input(self, data: NDArray[Any], previous_mask: NDArray[Any]) -> Tensor:
        """Both arguments are the preprocessor's output. Only a cascade uses `previous_mask`."""
        if self.configuration_manager.previous_stage_name:
            labels = self.label_manager.foreground_labels
            data = np.vstack((data, convert_labelmap_to_one_hot(previous_mask[0], labels, data.dtype)))
        check_is_finite(data, "The preprocessed image")
        return torch.from_numpy(np.ascontiguousarray(data, np.float32))

    def _iterate_slabs(self, networks: Sequence[nn.Module], data: Tensor) -> Iterator[Tensor]:
        slab_count = 0
        if self.on_device and self.device.type == "cuda":
            # A slab that does not fit in GPU memory is accumulated on the host.
            with suppress(torch.OutOfMemoryError):
                for slab in self.window.iterate_slabs(networks, data, on_device=True):
                    yield slab
                    slab_count += 1
                return
        yield from islice(self.window.iterate_slabs(networks, data, on_device=False), slab_count, None)

    @torch.inference_mode()
    def predict_logits(self, data: Tensor) -> Tensor:
        """The whole volume's mean over the folds, with the rounding of `nnUNetv2_predict`."""
        folds = (self._iterate_slabs([network], data) for network in self.networks)
        logits = reduce(Tensor.add_, (concatenate_slabs(slabs, data.shape[1], torch.device("cpu")) for slabs in folds))
        return logits.div_(len(self.networks)) if len(self.networks) > 1 else logits

    @torch.inference_mode()
    def segment(
        self, data: Tensor, properties: JsonDict, meter: ConfidenceMeter | None = None, *, with_probabilities: bool
    ) -> Callable[[], Segmentation]:
        """Run the networks on the preprocessor's output. The returned function may run in another thread."""

        def inspect_slab(logits: Tensor) -> Tensor:
            if not (logits.amin().isfinite() and logits.amax().isfinite()):
                raise UserError("The network's output is not finite. Check that its training did not diverge.")
            if meter:
                meter.add_logits(logits)
            return logits

        managers = self.plans_manager, self.configuration_manager, self.label_manager
        if with_probabilities or not has_default_resampling(*managers[1:]):
            return partial(
                convert_logits, self, inspect_slab(self.predict_logits(data)), properties, with_probabilities
            )
        slabs = map(inspect_slab, self._iterate_slabs(self.networks, data))
        return partial(Segmentation, resample_mask(slabs, data.shape[1:], properties, *managers))
