"""A DICOM series with a label map, for the tests of SEG and RTSTRUCT."""

import numpy as np

from nnunet_meta.io.dicom_output import SourceSeries
from nnunet_meta.io.reader import read_image
from nnunet_meta.io.scan import Scan
from nnunet_meta.io.source_tree import SourceDirectory
from tests.helpers.downloads import write_dicom

PATIENT = {"PatientName": "Müller^Zoë", "PatientID": "MRN-4711"}
REGIONS = {"liver": [1], "Läsion": [2], "absent": [3]}
# A frame's bits do not fill whole bytes.
SHAPE = (8, 21, 27)
OBLIQUE = [0.8, 0.6, 0, 0, 0, -1]


def generate_labels():
    """The liver has holes, with an island in one, and omits slices. The lesion touches the border."""
    labels = np.zeros(SHAPE, np.uint8)
    labels[[1, 2, 3, 6], 2:17, 3:22] = 1
    labels[2:4, 4:11, 5:12] = labels[2, 13:15, 6:9] = 0
    labels[2, 7, 8] = 1
    labels[3, 12:15, 14:19] = labels[7, 19:, 24:] = 2
    return labels


def write_source_series(directory, voxels=None, *, orientation=(1, 0, 0, 0, 1, 0), offsets=None, study="1.2.9", **tags):
    voxels = generate_labels().astype(np.int16) if voxels is None else voxels
    normal = np.cross(orientation[:3], orientation[3:])
    tags = PATIENT | {"StudyInstanceUID": study, "FrameOfReferenceUID": f"{study}.1"} | tags
    for index, offset in enumerate(2.5 * np.arange(len(voxels)) if offsets is None else offsets):
        write_dicom(
            directory / f"{99 - index}.dcm",
            voxels[index],
            0,
            ImagePositionPatient=((-160, -170, 33) + offset * normal).round(4).tolist(),
            ImageOrientationPatient=list(orientation),
            SpecificCharacterSet="ISO_IR 100",
            **tags,
        )
    return directory


def write_dicom_mask(writer, path, series, labels=None, regions=REGIONS):
    """Returns the image of `series`."""
    [image] = read_image(series, fill_gaps=True)
    source = SourceSeries(SourceDirectory(series).list_files(), requires_positions=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer(path, Scan(generate_labels() if labels is None else labels, image.grid), regions, source, "model")
    return image
