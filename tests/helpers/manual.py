"""The manual's shell commands, and synthetic stand-ins for the files that they name."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

from nnunet_meta.data.dataset import RAW_VARIABLE, get_root_directory
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.io.archive import ARCHIVE_SUFFIX
from nnunet_meta.utils.filesystem import write_json
from tests.helpers import downloads
from tests.helpers.dicom_masks import write_source_series
from tests.helpers.downloads import generate_mask, generate_noise, write_volume
from tests.helpers.paths import REPOSITORY
from tests.helpers.survival_cohort import write_cohort

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def list_commands(page):
    text = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


def write_hippocampus(directory):
    for index, load in enumerate(generate_phantoms(30, 1, (8, 16, 16)).loaders):
        case, name = load(), f"hippocampus_{2 * index + 1:03}.nii.gz"
        write_volume(directory / "imagesTr" / name, case.channels[0].voxels)
        write_volume(directory / "labelsTr" / name, case.mask.voxels)
    labels = {"0": "background", "1": "Anterior", "2": "Posterior"}
    write_json(directory / "dataset.json", {"name": "Hippocampus", "modality": {"0": "MRI"}, "labels": labels})


def write_study(directory):
    for stem in (f"p{patient}/v{visit}" for patient in range(5) for visit in range(2)):
        for suffix in ("/T2.nrrd", "_t1.nii.gz", "_t2.nii.gz"):
            write_volume(directory / (stem + suffix), generate_noise(stem + suffix))
        write_volume(directory / f"{stem}/mask.nrrd", generate_mask())
        write_volume(directory / f"{stem}_seg.nii.gz", generate_mask(values=(1, 2)))


def write_brats_with_survival(directory):
    rows = ["Brats20ID,Age,Survival_days,Extent_of_Resection", *write_cohort(directory, 40)]
    (directory / "survival_info.csv").write_text("\n".join(rows))


def copy_from_dataset(subdirectory, directory):
    shutil.copytree(max(get_root_directory(RAW_VARIABLE).iterdir()) / subdirectory, directory)


def write_noise_volume(path):
    write_volume(path, generate_noise(path.name))


INPUT_WRITERS = {
    "Task04_Hippocampus": write_hippocampus,
    "study": write_study,
    "ct_study": write_source_series,
    "BraTS2020": write_brats_with_survival,
    "ASNR-MICCAI-BraTS2023-GLI-Challenge-TrainingData": partial(downloads.write_brats, year=2023, cases=2),
    "BraTS2018": partial(downloads.write_brats, year=2018),
    **{
        f"MICCAI_BraTS2020_{part}Data": partial(downloads.write_brats, year=2020) for part in ("Training", "Validation")
    },
    **dict.fromkeys(("manifest-1600709154662", "LIDC-IDRI"), downloads.write_lidc),
    "LIDC-XML-only": lambda directory: downloads.write_xml(directory / "001.xml", [], "9.9"),
    "1512427": downloads.write_fbts,
    "archive": partial(downloads.write_lungs2d, slices=26),
    "dataverse_files": partial(downloads.write_wmh, cases_per_site=4),
    "Dataset_BUSI": downloads.write_busi,
    "ISIC2018": downloads.write_isic,
    "LUNA16": downloads.write_luna16,
    "PH2Dataset": downloads.write_ph2,
    **dict.fromkeys(("scans", "new_scans", "coarse_scans"), partial(copy_from_dataset, "imagesTs")),
    **dict.fromkeys(
        ("labelsTs", "predictions", "stock_predictions", "tuned_predictions"), partial(copy_from_dataset, "labelsTs")
    ),
    **dict.fromkeys(("first.nii.gz", "second.nii.gz", "sharp.nii.gz", "flair.nii.gz"), write_noise_volume),
    "sharp_scans": lambda directory: write_volume(directory / "sharp.nii.gz", generate_noise(0, (8, 256, 256))),
    "ages.csv": lambda path: path.write_text(
        "case,age\n" + "".join(f"{mask.name},60\n" for mask in Path("predictions").iterdir())
    ),
}


def write_missing_input(path):
    """Write the file, directory or archive at `path`, if it has a writer and does not exist."""
    unpacked = path.with_name(ARCHIVE_SUFFIX.sub("", path.name))
    if unpacked.name in INPUT_WRITERS and not path.exists():
        INPUT_WRITERS[unpacked.name](unpacked)
        if unpacked != path:
            shutil.make_archive(unpacked, path.suffix[1:], unpacked.parent, unpacked.name)
