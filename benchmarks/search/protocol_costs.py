"""The dry runs of docs/protocols.md, on datasets as large as the papers' own.

    taskset -c 0 python -m benchmarks search.protocol_costs [METHOD ...]

Each dataset is one synthetic scan of the real size, linked under as many names as the real dataset has cases.
"""

import re
import shlex
from argparse import ArgumentParser, Namespace
from typing import NamedTuple

import numpy as np
from nnunetv2.experiment_planning.dataset_fingerprint import fingerprint_extractor

from benchmarks.common.harness import Harness, use_temporary_directories
from nnunet_meta.cli import main
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.source import Case, Scan, Source
from nnunet_meta.nnunet_compat import FINGERPRINT_FILE, patch_process_pools
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.paths import REPOSITORY
from tests.helpers.synthetic_models import generate_ball


class DatasetSize(NamedTuple):
    training_count: int
    test_count: int
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    channel_count: int = 1
    head_shape: tuple[int, ...] | None = None


# By the dataset IDs on that page.
SIZES = {
    1: DatasetSize(2758, 306, (512, 512), (0.49, 0.49)),
    5: DatasetSize(214, 53, (512, 512), (1, 1)),
    17: DatasetSize(60, 110, (48, 240, 240), (0.96, 0.96, 3), 2, (46, 190, 160)),
    20: DatasetSize(296, 73, (155, 240, 240), (1, 1, 1), 4, (140, 170, 137)),
}


def write_linked_dataset(dataset_id: int) -> None:
    size, labels = SIZES[dataset_id], {"background": 0, "shell": 1, "core": 2}
    images, mask = generate_ball(size.shape, size.channel_count, 0, size.head_shape)
    case = Case("one", None, [Scan.spaced(image, size.spacing) for image in images], Scan(mask.astype(np.uint8)))
    dataset = write_dataset(Source("Synthetic", ["MR"] * size.channel_count, labels, [lambda: case]), dataset_id)
    write_fingerprint(dataset, size.training_count)
    for kind in ("images", "labels"):
        for path in list((dataset.raw / f"{kind}Tr").iterdir()):
            for index in range(size.training_count + size.test_count):
                directory = dataset.raw / f"{kind}{'Tr' if index < size.training_count else 'Ts'}"
                (directory / path.name.replace("one", f"case{index:04}")).hardlink_to(path)
            path.unlink()
    write_json(dataset.raw / "dataset.json", dataset.read_dataset_json() | {"numTraining": size.training_count})


def write_fingerprint(dataset: Dataset, case_count: int) -> None:
    """Repeat the fingerprint of the dataset's only scan."""
    extractor = fingerprint_extractor.DatasetFingerprintExtractor(dataset.name, 1)
    extractor.num_foreground_voxels_for_intensitystats, extractor.show_progress_bar = 1e5, False
    with patch_process_pools():
        extractor.run()
    fingerprint = read_json(path := dataset.preprocessed / FINGERPRINT_FILE)
    write_json(path, fingerprint | {key: fingerprint[key] * case_count for key in ("spacings", "shapes_after_crop")})


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("methods", nargs="*")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    """Each dry run prints its own estimate, so no rows are recorded."""
    for line in re.findall(r"^nnunet-meta (run .*)", (REPOSITORY / "docs/protocols.md").read_text(), re.MULTILINE):
        arguments = shlex.split(line)
        if options.methods and arguments[arguments.index("--method") + 1] not in options.methods:
            continue
        with use_temporary_directories():
            write_linked_dataset(int(arguments[arguments.index("-d") + 1]))
            print(f"\n{line}", flush=True)
            main([*arguments, "--dry-run"])
