"""The patches of nnU-Net outside its model hub, its file names, and the differences between its releases 2.8 and 2.9.

Commands that need no torch import this module, so torch and nnU-Net are imported inside the functions.
"""

import math
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from nnunet_meta.exceptions import UserError
from nnunet_meta.outputs.staging import stage_file
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.filesystem import JsonDict, read_json, read_optional_json, write_durably, write_json

# Releases


@cache
def get_nnunet_version() -> str:
    from importlib.metadata import version

    return version("nnunetv2")


def is_release_28() -> bool:
    return get_nnunet_version().startswith("2.8.")


def _require_release_29(path: Path) -> None:
    if is_release_28():
        raise UserError(
            f"{path} was written by nnU-Net 2.9 or later, and nnunetv2 {get_nnunet_version()} cannot read it. "
            "Upgrade with: pip install --upgrade 'nnunetv2>=2.9.2,<2.10'"
        )


# File names

FINGERPRINT_FILE, SUMMARY_FILE, POSTPROCESSING_FILE = "dataset_fingerprint.json", "summary.json", "postprocessing.json"
FINAL_CHECKPOINT, LATEST_CHECKPOINT, BEST_CHECKPOINT = "checkpoint_final", "checkpoint_latest", "checkpoint_best"
# Each pair has the format of 2.9, then that of 2.8, which 2.9 still reads.
CHECKPOINT_SUFFIXES = SAFETENSORS_SUFFIX, PTH_SUFFIX = ".safetensors", ".pth"
PROPERTIES_SUFFIXES = JSON_PROPERTIES_SUFFIX, PICKLE_PROPERTIES_SUFFIX = "_properties.json", ".pkl"
FINGERPRINT_READER_KEY = "nnunet_meta_reader"
SAMPLING_STORE_MARKER = "fg_sampling/meta.json"


# Checkpoints


def get_checkpoint_stem(name: str | Path) -> str:
    path = Path(name)
    return path.stem if path.suffix in CHECKPOINT_SUFFIXES else path.name


def get_checkpoint_path(fold_directory: Path | str, name: str) -> Path:
    """The path that the installed release writes."""
    return Path(fold_directory, get_checkpoint_stem(name) + (PTH_SUFFIX if is_release_28() else SAFETENSORS_SUFFIX))


def find_checkpoint(fold_directory: Path | str, name: str = FINAL_CHECKPOINT) -> Path | None:
    """The file `name`, or else the checkpoint with its stem in either format."""
    names = [name, *(get_checkpoint_stem(name) + suffix for suffix in CHECKPOINT_SUFFIXES)]
    return next(filter(Path.is_file, (Path(fold_directory, candidate) for candidate in names)), None)


def check_checkpoint_release(path: Path) -> None:
    if path.suffix == SAFETENSORS_SUFFIX:
        _require_release_29(path)


@contextmanager
def restrict_checkpoint_loading(source: Path | str) -> Iterator[None]:
    """`torch.load` runs no code from a file, even where nnU-Net 2.8 passes `weights_only=False`."""
    import numpy as np
    import torch

    # nnU-Net logs NumPy scalars, which NumPy 1 and 2 pickle under different module names.
    scalar = np.float64().__reduce__()[0]
    allowed: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    allowed += {type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["Float"] + "?"}
    try:
        with (
            override_environment(TORCH_FORCE_WEIGHTS_ONLY_LOAD=1, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=0),
            torch.serialization.safe_globals(allowed),
        ):
            yield
    except pickle.UnpicklingError:
        raise _build_unsafe_pickle_error(source) from None


def _build_unsafe_pickle_error(source: Path | str) -> UserError:
    return UserError(
        f"{source}: damaged, or a pickle with objects other than tensors and plain data. Loading such objects can "
        "run code, so it was not loaded. Get a copy without them."
    )


def read_checkpoint(path: Path, *keys: str) -> JsonDict:
    """At least those of `keys` that it contains. The tensors of other keys are not read."""
    check_checkpoint_release(path)
    if path.suffix == SAFETENSORS_SUFFIX:
        return import_module("nnunetv2.utilities.checkpoints").load_checkpoint_file(str(path), keys=keys)
    import torch

    with restrict_checkpoint_loading(path):
        return torch.load(path, map_location="cpu", mmap=True)


def write_checkpoint_durably(save: Callable[[Any], None], path: Path) -> None:
    """Calls nnU-Net's `save_checkpoint`, which does no fsync. A power loss leaves the old file or the new one."""
    path = get_checkpoint_path(path.parent, path.name)
    if is_release_28():
        # Through memory, as torch would report a full disk as a RuntimeError.
        save(content := BytesIO())
        if content.tell():
            write_durably(path, content.getbuffer())
        return
    # The base name decides whether the optimizer's state is kept.
    with stage_file(path, durable=True, keep_name=True) as staged:
        save(str(staged))
        # Only rank 0 writes, and not under --disable_checkpointing.
        is_written = staged.is_file()
    if is_written:
        path.with_suffix(PTH_SUFFIX).unlink(missing_ok=True)


def write_portable_checkpoint(checkpoint: JsonDict, fold_directory: Path) -> None:
    """In the format that every nnU-Net v2 reads, whichever release is installed."""
    import torch

    torch.save(checkpoint, content := BytesIO())
    write_durably(fold_directory / (FINAL_CHECKPOINT + PTH_SUFFIX), content.getbuffer())


@contextmanager
def cache_state_dict(network: Any) -> Iterator[None]:
    """nnU-Net's `load_checkpoint` calls `state_dict` once per key, which takes a deep network a minute."""
    vars(network)["state_dict"] = cache(network.state_dict)
    try:
        yield
    finally:
        del vars(network)["state_dict"]


# Case properties and preprocessed data


class _PlainDataUnpickler(pickle.Unpickler):
    _NUMPY_NAMES = frozenset({"dtype", "ndarray", "scalar", "_reconstruct", "_frombuffer"})

    def find_class(self, module: str, name: str) -> Any:
        is_numpy = module.partition(".")[0] == "numpy" and name in self._NUMPY_NAMES
        if not is_numpy and (module, name) != ("collections", "OrderedDict"):
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


def _load_plain_pickle(path: Path | str) -> Any:
    try:
        with Path(path).open("rb") as file:
            return _PlainDataUnpickler(file).load()
    except pickle.UnpicklingError, EOFError:
        raise _build_unsafe_pickle_error(path) from None


def find_properties(directory: Path, case: str) -> Path | None:
    return next(filter(Path.is_file, (directory / (case + suffix) for suffix in PROPERTIES_SUFFIXES)), None)


def read_properties(directory: Path, case: str) -> JsonDict:
    if is_release_28():
        if (path := directory / (case + JSON_PROPERTIES_SUFFIX)).is_file():
            _require_release_29(path)
        return _load_plain_pickle(directory / (case + PICKLE_PROPERTIES_SUFFIX))
    try:
        return import_module("nnunetv2.utilities.serialization").load_properties(str(directory / case))
    except pickle.UnpicklingError:
        raise _build_unsafe_pickle_error(directory / (case + PICKLE_PROPERTIES_SUFFIX)) from None
    except ValueError, EOFError:
        raise UserError(f"{find_properties(directory, case)} is damaged. Run nnUNetv2_preprocess again.") from None


def write_properties(directory: Path, case: str, properties: JsonDict) -> None:
    if is_release_28():
        (directory / (case + PICKLE_PROPERTIES_SUFFIX)).write_bytes(pickle.dumps(properties))
    else:
        import_module("nnunetv2.utilities.serialization").save_properties(properties, str(directory / case))


def is_builtin_reader(reader_name: str) -> bool:
    return reader_name.removesuffix("WithReorient") in ("SimpleITKIO", "NibabelIO", "Tiff3DIO", "NaturalImage2DIO")


def is_reorienting_reader(reader_name: str) -> bool:
    return "Reorient" in reader_name


def is_read_with_reorientation(properties: JsonDict) -> bool:
    """Whether the reader that produced a case's `properties` was one that reorients to RAS."""
    sitk_geometry, nibabel_geometry = (properties.get(key, {}) for key in ("sitk_stuff", "nibabel_stuff"))
    return "original_orientation" in sitk_geometry or "reoriented_affine" in nibabel_geometry


def check_preprocessed_release(directory: Path) -> None:
    if is_release_28() and any(directory.glob(f"*{JSON_PROPERTIES_SUFFIX}")):
        _require_release_29(directory)


def check_fingerprint_release(path: Path) -> None:
    """The planner of 2.8 would pair the RAS shapes of a 2.9 fingerprint with a reader that does not reorient."""
    fingerprint = read_optional_json(path) if is_release_28() else {}
    if "image_reader_writer" in fingerprint and FINGERPRINT_READER_KEY not in fingerprint:
        _require_release_29(path)


def has_plain_default_reader(file_ending: str) -> bool:
    """Whether nnU-Net's default reader for this volume format keeps the stored axis order."""
    return file_ending == ".nii" or (is_release_28() and file_ending in (".nii.gz", ".nrrd", ".mha", ".gipl"))


def record_fingerprint_reader(path: Path, reader_name: str) -> None:
    """Later plans from this fingerprint need the same reader. The planner of 2.9 checks `image_reader_writer`."""
    write_json(path, read_json(path) | dict.fromkeys(("image_reader_writer", FINGERPRINT_READER_KEY), reader_name))


def has_sampling_locations(directory: Path, case: str) -> bool:
    """2.8 keeps foreground locations in each case's properties. 2.9 writes one store after the last case."""
    return (directory / SAMPLING_STORE_MARKER).is_file() or "class_locations" in read_properties(directory, case)


def write_sampling_locations(directory: Path, label_manager: Any, thread_count: int) -> None:
    if not is_release_28():
        module = import_module("nnunetv2.preprocessing.sampling_locations.extract_sampling_locations")
        with patch_process_pools():
            module.extract_sampling_locations_for_folder(
                str(directory),
                label_manager.classes_or_regions_for_sampling,
                num_processes=thread_count,
                show_progress_bar=False,
            )


def get_inference_arguments(preprocess: Callable[..., Any]) -> JsonDict:
    """With these, a preprocessor's method in 2.9 skips the mask of nonzero voxels unless it is given a mask."""
    module = "nnunetv2.preprocessing.preprocessors.default_preprocessor"
    return {} if is_release_28() else import_module(module).skip_seg_kwargs(preprocess)


def open_preprocessed_dataset(directory: Path, previous_stage_directory: str | None) -> Any:
    check_preprocessed_release(directory)
    module: Any = import_module("nnunetv2.training.dataloading.nnunet_dataset")
    if is_release_28():
        module.load_pickle = _load_plain_pickle
    return module.infer_dataset_class(str(directory))(str(directory), None, previous_stage_directory)


def load_preprocessed_case(dataset: Any, case: str) -> tuple[Any, Any, Any, JsonDict]:
    """The image, the mask, the previous stage's mask and the properties."""
    if is_release_28():
        return dataset.load_case(case)
    image, mask, previous_stage = dataset.load_case(case)
    return image, mask, previous_stage, read_properties(Path(dataset.source_folder), case)


def count_location_bytes(properties: JsonDict) -> int:
    return sum(getattr(locations, "nbytes", 0) for locations in properties.get("class_locations", {}).values())


def sample_patch_corner(
    loader: Any, case: str, shape: Sequence[int], properties: JsonDict, force_foreground: bool
) -> Any:
    """By `nnUNetDataLoader.get_bbox`, which draws from NumPy's global generator."""
    if is_release_28():
        return loader.get_bbox(shape, force_foreground, properties["class_locations"])[0]
    return loader.get_bbox(case, shape, force_foreground)[0]


# Postprocessing


def read_postprocessing(path: Path) -> tuple[list[Callable[..., Any]], list[JsonDict]]:
    """The arguments of `apply_postprocessing`, from the JSON file that both releases write."""
    module = import_module("nnunetv2.postprocessing.remove_connected_components")
    function, content = module.remove_all_but_largest_component_from_segmentation, read_json(path)
    if unknown_names := set(content["postprocessing_fns"]) - {function.__name__}:
        raise UserError(f"{path} names the unknown postprocessing function {min(unknown_names)}. Delete that file.")
    return [function] * len(content["postprocessing_fns"]), content["postprocessing_kwargs"]


def get_postprocessing_arguments(path: Path) -> tuple[str, Path]:
    """The option of `nnUNetv2_apply_postprocessing` for this JSON file, and its value."""
    return ("-pp_pkl_file", path.with_suffix(".pkl")) if is_release_28() else ("-pp_file", path)


# Patches


@contextmanager
def patch_process_pools() -> Iterator[None]:
    """Fingerprinting, evaluation and postprocessing use threads. Each process would take seconds to import torch."""
    from multiprocessing import dummy
    from unittest.mock import patch

    fingerprinting = "experiment_planning.dataset_fingerprint.fingerprint_extractor"
    names = ["evaluation.evaluate_predictions", "postprocessing.remove_connected_components"]
    with ExitStack() as stack:
        for name in (*names, fingerprinting if is_release_28() else "utilities.pool_utils"):
            stack.enter_context(patch(f"nnunetv2.{name}.multiprocessing", SimpleNamespace(get_context=lambda _: dummy)))
        yield


@contextmanager
def patch_case_listing(list_cases: Callable[[], Mapping[str, JsonDict]]) -> Iterator[None]:
    """nnU-Net takes each case's `images` from `list_cases`. Its own listing compares every case with every file."""
    from unittest.mock import patch

    def list_images(_directory: str, _file_ending: str, cases: list[str]) -> list[list[str]]:
        files = list_cases()
        return [files[case]["images"] for case in cases]

    with patch("nnunetv2.utilities.utils.create_lists_from_splitted_dataset_folder", list_images):
        yield


@contextmanager
def patch_default_reader(reader_name: str | None) -> Iterator[None]:
    """Fingerprinting and planning try `reader_name` first, unless `dataset.json` names a reader."""
    from unittest.mock import patch

    registry = import_module("nnunetv2.imageio.reader_writer_registry")
    preferred = [registry.recursive_find_reader_writer_by_name(reader_name)] if reader_name else []
    with patch.object(registry, "LIST_OF_IO_CLASSES", preferred + registry.LIST_OF_IO_CLASSES):
        yield


@contextmanager
def patch_planner_threads(thread_count: int) -> Iterator[None]:
    """The planner takes torch's thread count from `nnUNet_n_proc_DA`, and that of 2.8 crashes on 0."""
    with override_environment(nnUNet_n_proc_DA=thread_count):
        yield


@contextmanager
def preserve_cudnn_benchmark() -> Iterator[None]:
    """The predictor of 2.8 turns cuDNN's autotuning on, which takes seconds for every new shape."""
    from torch.backends import cudnn

    is_enabled = cudnn.benchmark
    yield
    cudnn.benchmark = is_enabled


def copy_outputs_to_host(outputs: list[JsonDict]) -> list[JsonDict]:
    """What nnU-Net's epoch loop does to the outputs of its steps. In 2.8 each step copies its own."""
    return outputs if is_release_28() else import_module("nnunetv2.utilities.collate_outputs").outputs_to_host(outputs)


class TrainerCompatMixin:
    """Goes before `nnUNetTrainer` among a trainer's bases."""

    output_folder_base: str
    _handles_sigusr1 = False

    def __init__(self, *arguments: Any) -> None:
        import torch

        super().__init__(*arguments)
        # 2.8 has only `local_rank`, which in 2.9 repeats on every node.
        self.global_rank: int = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0

    def on_train_start(self) -> None:
        """nnU-Net rewrites `plans.json` in place, where other folds read it and a kill would truncate it."""
        model_directory = self.output_folder_base
        with TemporaryDirectory() as self.output_folder_base:
            super().on_train_start()  # type: ignore[misc]
            for path in Path(self.output_folder_base).iterdir():
                write_durably(Path(model_directory, path.name), path.read_bytes())
        self.output_folder_base = model_directory

    def disable_pseudo_dice_checkpoints(self) -> None:
        """nnU-Net no longer writes `checkpoint_best`. 2.8 has no hook for that."""
        self._best_ema = math.inf

    def enable_exit_signal(self) -> None:
        """SIGUSR1 ends the training as in nnU-Net 2.9. Without this call the process's own handler stays."""
        self._handles_sigusr1 = True
        self._install_exit_signal_handler()

    def _install_exit_signal_handler(self) -> None:
        """2.9 calls this from the constructor and at the start of each epoch."""
        if is_release_28() or threading.current_thread() is not threading.main_thread():
            return
        if self._handles_sigusr1:
            super()._install_exit_signal_handler()  # type: ignore[misc]
        # Triton's compiler replaces the native handlers without Python's knowledge.
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)):
                signal.signal(number, handler)
