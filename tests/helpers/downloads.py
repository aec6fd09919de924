"""Small synthetic versions of the downloads that cannot be redistributed, with the irregularities of the real ones."""

import json
import zlib

import h5py
import numpy as np
import pydicom
import SimpleITK as sitk
import tifffile
from PIL import Image

from nnunet_meta.data.dataset import DETAILS_FILE, RECORD_FILE
from nnunet_meta.data.grouping import find_shared_patients, group_by_patient
from nnunet_meta.data.patients import read_patients
from nnunet_meta.data.splits import Fold
from nnunet_meta.utils.filesystem import read_json

VOLUME_SHAPE, PLANE_SHAPE = (16, 18, 20), (32, 36)
OBLIQUE = (0.8, -0.6, 0, 0.6, 0.8, 0, 0, 0, 1)
BRATS_NAMES = {
    2017: "Brats17_2013_{}_1",
    2018: "Brats18_TCIA01_{}_1",
    2019: "BraTS19_CBICA_A{}_1",
    2020: "BraTS20_Training_{:03}",
    2021: "BraTS2021_{:05}",
    2023: "BraTS-GLI-{:05}-000",
}


def generate_noise(seed, shape=VOLUME_SHAPE, dtype=np.int16):
    return np.random.default_rng(zlib.crc32(str(seed).encode())).integers(1, 250, shape).astype(dtype)


def generate_mask(shape=VOLUME_SHAPE, values=(1,), dtype=np.uint8):
    """Nested boxes, the first value outermost."""
    mask = np.zeros(shape, dtype)
    for depth, value in enumerate(values):
        mask[tuple(slice(2 + depth, size - 6 - depth) for size in shape)] = value
    return mask


def create_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_volume(path, voxels, compress=False, **geometry):
    image = sitk.GetImageFromArray(voxels, isVector=False)
    for name, value in geometry.items():
        getattr(image, f"Set{name.title()}")(value)
    sitk.WriteImage(image, create_parent(path), compress)


def write_raster(path, pixels, mode=None, **options):
    image = Image.fromarray(pixels)
    image.convert(mode or image.mode).save(create_parent(path), **options)


def read_voxels(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def find_image(dataset, case, channel=0):
    (path,) = dataset.raw.glob(f"images*/{case}_{channel:04}.nii.gz")
    return path


def find_mask(dataset, case):
    (path,) = dataset.raw.glob(f"labels*/{case}.nii.gz")
    return path


def read_geometry(path):
    image = sitk.ReadImage(path)
    return (*image.GetSpacing(), *image.GetOrigin(), *image.GetDirection())


def read_record(dataset):
    return read_json(dataset.raw / RECORD_FILE)


def read_details(dataset):
    return read_json(dataset.raw / DETAILS_FILE)


def list_labeled_cases(dataset):
    return sorted(dataset.list_training_cases() + dataset.list_test_cases())


def read_splits(dataset):
    return [Fold(**fold) for fold in read_json(dataset.raw / "splits_final.json")]


def check_splits(dataset):
    """Returns the numbers of training and test patients."""
    patients, training = read_patients(dataset), dataset.list_training_cases()
    assert not find_shared_patients(training, dataset.list_test_cases(), patients)
    assert sorted(case for fold in read_splits(dataset) for case in fold.val) == training
    assert not any(find_shared_patients(fold.train, fold.val, patients) for fold in read_splits(dataset))
    return len(group_by_patient(training, patients)), len(group_by_patient(dataset.list_test_cases(), patients))


def write_fbts_slice(path, patient, kind=1):
    """Column-major, as in MATLAB. The tumor is in row 1, column 5."""
    mask = np.zeros((32, 32), np.uint8)
    mask[5, 1] = 1
    with h5py.File(create_parent(path), "w", userblock_size=512) as file:
        file["cjdata/image"] = mask.astype(np.int16) * 900 + int(path.stem)
        file["cjdata/tumorMask"] = mask
        file["cjdata/label"] = [[float(kind)]]
        file["cjdata/PID"] = np.array([[ord(letter)] for letter in patient], np.uint16)


def write_fbts(root):
    for number in range(30):
        write_fbts_slice(root / f"part{number % 2}" / f"{number + 1}.mat", f"{number // 2}", number // 10 + 1)
    return root


def write_msd(root):
    for directory, numbers in (("imagesTr", range(10)), ("labelsTr", range(10)), ("imagesTs", [20])):
        for number in numbers:
            voxels = generate_noise(number)
            voxels = (
                generate_mask(values=(1, 2), dtype=np.float32)
                if "labels" in directory
                else np.stack([voxels, voxels + 10])
            )
            write_volume(
                root / directory / f"prostate_{number:02}.nii.gz", voxels, spacing=(0.5, 0.5, 1, 1)[: voxels.ndim]
            )
        (root / directory / "._prostate_00.nii.gz").write_bytes(b"macOS")
    labels = {"0": "background", "1": "PZ", "2": "TZ"}
    (root / "dataset.json").write_text(json.dumps({"modality": {"0": "T2", "1": "ADC"}, "labels": labels}))
    return root


def write_brats_case(directory, name, suffix=".nii.gz", has_mask=True):
    """The edema contains the core, which contains the enhancing tumor."""
    is_2023 = "-" in name
    roles = ("-t1n", "-t1c", "-t2w", "-t2f", "-seg") if is_2023 else ("_t1", "_t1ce", "_t2", "_flair", "_seg")
    mask = (
        generate_mask(values=(2, 1, 3), dtype=np.float32)
        if is_2023
        else generate_mask(values=(2, 1, 4), dtype=np.int16)
    )
    for channel, role in enumerate(roles[: 4 + has_mask]):
        voxels = mask if channel == 4 else generate_noise((name, channel))
        write_volume(directory / name / f"{name}{role}{suffix}", voxels, origin=(0, -239, 0))


def write_brats(root, year=2021, cases=6, suffix=".nii.gz"):
    """Up to 2020, every third case is of low grade."""
    grades = {BRATS_NAMES[year].format(number): "HGG" if number % 3 else "LGG" for number in range(1, cases + 1)}
    for name, grade in grades.items():
        write_brats_case(root / grade if year < 2020 else root, name, suffix)
    if year == 2020:
        rows = [f"{grade},Brats17_CBICA_AAB_1,NA,{name}\n" for name, grade in grades.items()]
        heading = "Grade,BraTS_2017_subject_ID,TCGA_TCIA_subject_ID,BraTS_2020_subject_ID\n"
        (root / "name_mapping.csv").write_text(heading + "".join(rows))
    return root


def write_wmh_case(directory):
    for name in ("pre/FLAIR", "pre/T1", "orig/FLAIR", "orig/T1", "pre/3DT1"):
        voxels = generate_noise((directory.name, name), (9, 9, 9) if "3D" in name else VOLUME_SHAPE, np.float32)
        write_volume(directory / f"{name}.nii.gz", voxels, spacing=(1, 1, 3), origin=(90.5, 1, 2), direction=OBLIQUE)
    mask = generate_mask(values=(1, 2), dtype=np.float32)
    write_volume(directory / "wmh.nii.gz", mask, spacing=(1, 1, 3.000001), origin=(90.50001, 1, 2), direction=OBLIQUE)


def write_wmh(root, cases_per_site=2):
    for start, site in ((0, "Utrecht"), (50, "Singapore"), (100, "Amsterdam/GE3T")):
        for number in range(start, start + cases_per_site):
            write_wmh_case(root / "training" / site / str(number))
    write_wmh_case(root / "test/Utrecht/40")
    write_wmh_case(root / "test/Amsterdam/Philips_VU .PETMR_01./160")
    for name in ("result", "wmh"):
        write_volume(root / f"additional_annotations/observer_o3/training/Utrecht/0/{name}.nii.gz", generate_mask())
    return root


def write_dicom(path, pixels, z, series="1.2.3", **tags):
    content = pydicom.Dataset()
    content.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
    defaults = {
        "SOPClassUID": pydicom.uid.CTImageStorage,
        "SOPInstanceUID": f"1.2.{zlib.crc32(series.encode())}.{zlib.crc32(path.name.encode())}",
        "SeriesInstanceUID": series,
        "Modality": "CT",
        "PatientID": "LIDC-IDRI-0001",
        "InstanceNumber": 1,
        "ImagePositionPatient": [-160, -170, z],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.75, 0.5],
        "SliceThickness": 1.25,
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    }
    content.update(defaults | tags)
    content.save_as(create_parent(path), enforce_file_format=True)


def write_series(directory, heights=range(-30, 2, 2), shape=PLANE_SHAPE, series="1.2.3", **tags):
    """File names and instance numbers decrease with z. Returns the Hounsfield units."""
    voxels = generate_noise((series, directory.name), (len(heights), *shape))
    voxels[:, 0, 0] = -2000
    for index, z in enumerate(heights):
        number = len(heights) - index
        write_dicom(directory / f"1-{number:03}.dcm", voxels[index], z, series, InstanceNumber=number, **tags)
    return voxels - 1024


def format_square_contour(z, left, top, side, inclusion="TRUE", uid=""):
    """The contour of `side` by `side` pixels, which runs just outside them."""
    steps = range(-1, side)
    ring = [(i, -1) for i in steps] + [(side, i) for i in steps]
    ring += [(side - 1 - x, side - 1 - y) for x, y in ring]
    edge = "".join(f"<edgeMap><xCoord>{left + x}</xCoord><yCoord>{top + y}</yCoord></edgeMap>" for x, y in ring)
    position = f"<imageZposition> {z} </imageZposition><imageSOP_UID>{uid}</imageSOP_UID>"
    return f"<roi>{position}<inclusion>{inclusion}</inclusion>{edge}</roi>"


def write_xml(path, readers, series="1.2.3"):
    """Each reader is a list of nodules, each the XML of its contours."""
    nodule = "<unblindedReadNodule><noduleID>1</noduleID>{}</unblindedReadNodule>".format
    sessions = "".join(f"<readingSession>{''.join(map(nodule, nodules))}</readingSession>" for nodules in readers)
    header = f"<ResponseHeader><SeriesInstanceUid>{series}</SeriesInstanceUid></ResponseHeader>"
    create_parent(path).write_text(f'<LidcReadMessage xmlns="http://www.nih.gov">{header}{sessions}</LidcReadMessage>')


def write_lidc(root, patients=6):
    for number in range(1, patients + 1):
        patient = f"LIDC-IDRI-{number:04}"
        directory = root / "manifest-16/LIDC-IDRI" / patient / "01-01-2000-NA-CT CHEST-30178/3000566.000000-NA-03192"
        write_series(directory, series=f"1.2.{number}", PatientID=patient)
        write_xml(
            directory / "069.xml",
            [[format_square_contour(-10, 12, 5, 6) + format_square_contour(-12, 12, 5, 6)]] * 4,
            f"1.2.{number}",
        )
    return root


def write_luna16(root):
    for number in range(6):
        name = f"1.3.6.1.4.1.14519.{number}.mhd"
        write_volume(root / f"subset{number % 2}" / name, generate_noise(number) - 1000, spacing=(0.7, 0.7, 1.25))
        mask = generate_mask(values=(3, 4, 5), dtype=np.int16)
        write_volume(root / "seg-lungs-LUNA16" / name, mask, compress=True, spacing=(0.7, 0.7, 1.25))
    return root


def write_lungs2d(root, slices=12):
    for number in range(slices):
        name = f"ID_{number // 2:04}_Z_{140 + number:04}.tif"
        tifffile.imwrite(create_parent(root / "2d_images" / name), generate_noise(number, PLANE_SHAPE) - 1024)
        tifffile.imwrite(create_parent(root / "2d_masks" / name), generate_mask(PLANE_SHAPE, [255]))
    return root


def write_busi(root):
    """`benign (1)` has two masks, and occurs again as `malignant (4)`."""
    for kind in ("benign", "malignant", "normal"):
        for number, mode in enumerate(("1", "RGB", "RGBA", "L", "P"), 1):
            seed = ("benign", 1) if (kind, number) == ("malignant", 4) else (kind, number)
            write_raster(root / kind / f"{kind} ({number}).png", generate_noise(seed, PLANE_SHAPE, np.uint8), "RGB")
            write_raster(
                root / kind / f"{kind} ({number})_mask.png",
                generate_mask(PLANE_SHAPE, [255 * (kind != "normal")]),
                mode,
            )
    write_raster(root / "benign/benign (1)_mask_1.png", np.roll(generate_mask(PLANE_SHAPE, [255]), 3, axis=1), "1")
    return root


def write_ph2(root):
    for name in (f"IMD{number:03}" for number in range(6)):
        directory = root / "PH2 Dataset images" / name
        write_raster(
            directory / f"{name}_Dermoscopic_Image/{name}.bmp", generate_noise(name, (*PLANE_SHAPE, 3), np.uint8)
        )
        write_raster(directory / f"{name}_lesion/{name}_lesion.bmp", generate_mask(PLANE_SHAPE, [255]), "1")
        write_raster(directory / f"{name}_roi/{name}_R1_Label4.bmp", np.full(PLANE_SHAPE, 255, np.uint8), "1")
    return root


def write_isic(root):
    for number, part in enumerate(["Training"] * 5 + ["Validation", "Test"]):
        name, shape = f"ISIC_{number:07}", (32 + 4 * number, 40)
        write_raster(root / f"ISIC2018_Task1-2_{part}_Input/{name}.jpg", generate_noise(number, (*shape, 3), np.uint8))
        write_raster(root / f"ISIC2018_Task1_{part}_GroundTruth/{name}_segmentation.png", generate_mask(shape, [255]))
    return root


def write_pairs(root):
    """Two channels and two labels in NRRD, for two visits of each patient."""
    for patient, visit in np.ndindex(6, 2):
        for name in ("t1", "t2", "truth"):
            voxels = generate_mask(values=(10, 20)) if name == "truth" else generate_noise((patient, visit, name))
            write_volume(root / f"p{patient}/v{visit}_{name}.nrrd", voxels, spacing=(0.9, 0.9, 1.1))
    return root


PAIRS_OPTIONS = {
    "images": ["{patient}/{case}_t1.nrrd", "{patient}/{case}_t2.nrrd"],
    "masks": "{patient}/{case}_truth.nrrd",
    "channels": ["T1", "T2"],
    "labels": ["liver=10", "tumour=20"],
}
