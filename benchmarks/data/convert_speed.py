"""Times `nnunet-meta convert` against its peers as whole commands on the same cores, and measures its memory.

python -m benchmarks data.convert_speed DATA [TASK ...]

DATA contains `hippocampus`, `ms-lesions` and `lidc`. The full-size cases are generated from these real scans.
"""

import json
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pydicom
import SimpleITK as sitk
from scipy.ndimage import zoom

from benchmarks.common.harness import Harness, Row, measure_command, time_command, use_temporary_directories
from nnunet_meta.data.dataset import DIRECTORY_VARIABLES
from nnunet_meta.utils.parallel import count_usable_cores

type Command = Sequence[object]
type PeerCommands = dict[str, Command]

BRATS_SHAPE = (155, 240, 240)
# It writes no masks, and 16 bits rather than the 32 that SimpleITK reads. Both favor this peer.
SIMPLEITK_SCRIPT = """
import os, pathlib, sys, SimpleITK as sitk
for index, directory in enumerate(pathlib.Path(sys.argv[1]).glob("*/*/")):
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(directory)))
    sitk.WriteImage(sitk.Cast(image, sitk.sitkInt16), f"{os.environ['nnUNet_raw']}/{index}.nii.gz")
"""


def generate_brain_case(data: Path, patient: str) -> list[np.ndarray]:
    """Return four channels with BraTS's size and brain fraction, and a mask with its three labels."""
    z, y, x = np.ogrid[tuple(map(slice, BRATS_SHAPE))]
    brain = ((z - 75) / 66) ** 2 + ((y - 120) / 86) ** 2 + ((x - 120) / 66) ** 2 < 1
    channels = []
    for name in ("T1", "FLAIR"):
        head = sitk.GetArrayFromImage(sitk.ReadImage(data / "ms-lesions" / patient / "pre" / f"{name}.nii.gz"))
        head = zoom(head, np.divide(BRATS_SHAPE, head.shape), order=1) * brain
        # BraTS's intensities reach the thousands, which makes its files about 2 MB.
        channels += [(head * maximum / head.max()).astype(np.int16) for maximum in (4000, 6000)]
    radius = np.sqrt((z - 75) ** 2 + (y - 100) ** 2 + (x - 100) ** 2) + channels[0] / 400
    return [*channels, np.select([radius < 17, radius < 24, radius < 34], [1, 4, 2]).astype(np.uint8)]


def prepare_brats(data: Path, directory: Path, case_count: int) -> PeerCommands:
    """Write two distinct cases. The others are links to them."""
    suffixes = ("t1", "t1ce", "t2", "flair", "seg")
    for index, patient in enumerate(("7", "19")):
        for suffix, voxels in zip(suffixes, generate_brain_case(data, patient), strict=True):
            sitk.WriteImage(sitk.GetImageFromArray(voxels), directory.with_name(f"{index}{suffix}.nii.gz"))
    for index in range(case_count):
        name = f"BraTS2021_{index:05}"
        (directory / name).mkdir()
        for suffix in suffixes:
            (directory / name / f"{name}_{suffix}.nii.gz").hardlink_to(
                directory.with_name(f"{index % 2}{suffix}.nii.gz")
            )
    # The script takes no arguments, so its input directory is replaced in its source.
    lines = Path(find_spec("nnunetv2.dataset_conversion.Dataset137_BraTS21").origin).read_text().splitlines()
    script = [f"    brats_data_dir = {str(directory)!r}" if "brats_data_dir =" in line else line for line in lines]
    return {"Dataset137_BraTS21.py": [sys.executable, "-c", "\n".join(script)]}


def prepare_decathlon(directory: Path, dataset_json: dict[str, object]) -> PeerCommands:
    (directory / "imagesTs").mkdir()
    (directory / "dataset.json").write_text(json.dumps({"training": [], "test": []} | dataset_json))
    command = ["nnUNetv2_convert_MSD_dataset", "-i", directory]
    return {"nnU-Net": command, f"nnU-Net -np {count_usable_cores()}": [*command, "-np", count_usable_cores()]}


def prepare_hippocampus(data: Path, directory: Path) -> PeerCommands:
    for name in ("imagesTr", "labelsTr"):
        shutil.copytree(data / "hippocampus" / name, directory / name, copy_function=shutil.copyfile)
        (directory / name).chmod(0o755)
    return prepare_decathlon(directory, json.loads((data / "hippocampus" / "dataset.json").read_text()))


def prepare_large_decathlon(data: Path, directory: Path, case_count: int, channel_count: int) -> PeerCommands:
    """Real heads with one channel, or four channels in one 4D file as in the brain tumor task."""
    image, mask = directory.with_name("image.nii.gz"), directory.with_name("mask.nii.gz")
    if channel_count == 1:
        shutil.copyfile(data / "ms-lesions/7/pre/FLAIR.nii.gz", image)
        shutil.copyfile(data / "ms-lesions/7/wmh.nii.gz", mask)
    else:
        *volumes, labels = generate_brain_case(data, "7")
        sitk.WriteImage(sitk.GetImageFromArray(np.stack(volumes).astype(np.float32), isVector=False), image)
        sitk.WriteImage(sitk.GetImageFromArray(np.minimum(labels, 1)), mask)
    for name, path in (("imagesTr", image), ("labelsTr", mask)):
        (directory / name).mkdir()
        for index in range(case_count):
            (directory / name / f"case_{index:03}.nii.gz").hardlink_to(path)
    modality = {str(index): f"MRI{index}" for index in range(channel_count)}
    return prepare_decathlon(directory, {"modality": modality, "labels": {"0": "background", "1": "lesion"}})


def prepare_lidc(data: Path, directory: Path, case_count: int, slice_count: int) -> PeerCommands:
    """Lengthen each sample series by repeating its real slices at its own step, and keep its real XML."""
    samples = sorted(data.glob("lidc/*/*/*/*/*.xml"))
    for case in range(case_count):
        xml = samples[case % len(samples)]
        slices = [pydicom.dcmread(path) for path in xml.parent.glob("*.dcm")]
        positions = sorted(float(dicom.ImagePositionPatient[2]) for dicom in slices)
        center, step = positions[len(slices) // 2], positions[1] - positions[0]
        uid, series = slices[0].SeriesInstanceUID, directory / f"LIDC-IDRI-{case:04}" / "series"
        series.mkdir(parents=True)
        (series / xml.name).write_text(xml.read_text().replace(uid, f"1.2.{case}"))
        for index in range(slice_count):
            dicom = slices[index % len(slices)]
            dicom.ImagePositionPatient[2] = center + (index - slice_count // 2) * step
            dicom.PatientID, dicom.SeriesInstanceUID = series.parent.name, f"1.2.{case}"
            dicom.SOPInstanceUID, dicom.InstanceNumber = f"1.2.{case}.{index}", index + 1
            dicom.save_as(series / f"{index}.dcm")
    return {"SimpleITK loop": [sys.executable, "-c", SIMPLEITK_SCRIPT, directory]}


def prepare_series(data: Path, directory: Path) -> PeerCommands:
    """One CT series of 300 slices of 512x512."""
    return prepare_lidc(data, directory, case_count=1, slice_count=300)


SPEED_TASKS: dict[str, tuple[str, Callable[[Path, Path], PeerCommands]]] = {
    "brats-20": ("brats", partial(prepare_brats, case_count=20)),
    "brats-100": ("brats", partial(prepare_brats, case_count=100)),
    "msd-hippocampus": ("msd", prepare_hippocampus),
    "msd-3d": ("msd", partial(prepare_large_decathlon, case_count=40, channel_count=1)),
    "msd-4d": ("msd", partial(prepare_large_decathlon, case_count=6, channel_count=4)),
    "lidc": ("lidc", partial(prepare_lidc, case_count=6, slice_count=130)),
    "dicom-series": ("pairs", prepare_series),
}
KIND_OPTIONS = {"pairs": ["--images", "{case}/series"]}
MEMORY_TASKS = {"brats-memory": ("brats", prepare_brats), "lidc-memory": ("lidc", partial(prepare_lidc, slice_count=4))}


def time_conversion(command: Command) -> float:
    with TemporaryDirectory() as output_directory:
        return time_command(*command, environment=dict.fromkeys(DIRECTORY_VARIABLES, output_directory))


def compare_speed(task: str, data: Path, round_count: int, harness: Harness) -> None:
    kind, prepare = SPEED_TASKS[task]
    with TemporaryDirectory() as root:
        (directory := Path(root, "Task01_Bench")).mkdir()
        convert = ["nnunet-meta", "convert", kind, directory, "-d", 1, *KIND_OPTIONS.get(kind, [])]
        commands = {"nnunet-meta": convert} | prepare(data, directory)
        sides = {name: partial(time_conversion, command) for name, command in commands.items()}
        timings = harness.measure_interleaved({"task": task, "cores": count_usable_cores()}, sides, round_count)
    for name, seconds in timings.items():
        extent, ratio = f"{min(seconds):.2f} to {max(seconds):.2f}", median(seconds) / median(timings["nnunet-meta"])
        print(f"{task:16} {name:22} {median(seconds):6.2f} s ({extent})  {ratio:.1f}x", flush=True)


def measure_memory(task: str, data: Path, case_count: int) -> Row:
    kind, prepare = MEMORY_TASKS[task]
    with use_temporary_directories() as root:
        (directory := root / "source").mkdir()
        prepare(data, directory, case_count)
        return measure_command("nnunet-meta", "convert", kind, directory, "-d", 1)._asdict()


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("tasks", nargs="*", choices=[*SPEED_TASKS, *MEMORY_TASKS])
    parser.add_argument("--rounds", type=int, default=3)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    print(f"{count_usable_cores()} cores")
    for task in options.tasks or [*SPEED_TASKS, *MEMORY_TASKS]:
        if task in SPEED_TASKS:
            compare_speed(task, options.data, options.rounds, harness)
            continue
        for count in (100, 1000):
            key = {"task": task, "cases": count, "cores": count_usable_cores()}
            row = harness.measure(key, partial(measure_memory, task, options.data, count))
            print(f"{task:16} {count:5} cases  peak {row['peak_megabytes']} MiB", flush=True)
