"""nnU-Net's fingerprint, with the number of intensity samples capped by the dataset's size."""

import math
from pathlib import Path

from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from nnunetv2.preprocessing.normalization.default_normalization_schemes import CTNormalization
from nnunetv2.preprocessing.normalization.map_channel_name_to_normalization import get_normalization_scheme

from nnunet_meta.utils.filesystem import JsonDict

# The foreground is a small part of a scan, so each of its voxels is still sampled many times.
SAMPLES_PER_VOXEL = 2
# A core reads and crops this many voxels in about 20 seconds.
MAX_SAMPLED_VOXELS = 3e8
MIN_SAMPLED_CASES = 5
SAMPLED_INTENSITY_COUNT = 1e6


class CappedFingerprintExtractor(DatasetFingerprintExtractor):
    """nnU-Net samples 10^8 intensities of each channel from any dataset, which takes seconds and over a gigabyte."""

    num_foreground_voxels_for_intensitystats: float

    @property
    def _channels(self) -> dict[str, str]:
        return self.dataset_json.get("channel_names") or self.dataset_json["modality"]

    def run(self, overwrite_existing: bool = False) -> JsonDict:
        # Only CT normalization uses these statistics, so for a CT they stay exactly nnU-Net's.
        if CTNormalization not in map(get_normalization_scheme, self._channels.values()):
            limit = SAMPLES_PER_VOXEL * self._count_largest_scan_voxels() * len(self.dataset)
            self.num_foreground_voxels_for_intensitystats = min(self.num_foreground_voxels_for_intensitystats, limit)
        return super().run(overwrite_existing)

    def _count_largest_scan_voxels(self) -> int:
        path = max((case["images"][0] for case in self.dataset.values()), key=lambda file: Path(file).stat().st_size)
        reader = determine_reader_writer_from_dataset_json(self.dataset_json, path, verbose=False)
        return reader().read_images([path])[0][0].size


class SampledFingerprintExtractor(CappedFingerprintExtractor):
    """Reads evenly spaced cases of a large dataset, for plans that are only shown. It is exact for a small one."""

    dataset: dict[str, JsonDict]

    def run(self, overwrite_existing: bool = False) -> JsonDict:
        cases, case_voxels = list(self.dataset), self._count_largest_scan_voxels() * len(self._channels)
        stride = math.ceil(len(cases) / max(MIN_SAMPLED_CASES, MAX_SAMPLED_VOXELS / case_voxels))
        if stride > 1:
            self.dataset = {case: self.dataset[case] for case in cases[::stride]}
            self.num_foreground_voxels_for_intensitystats = SAMPLED_INTENSITY_COUNT
        return super().run(overwrite_existing)
