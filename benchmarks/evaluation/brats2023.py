"""Agreement and speed of `--protocol brats2023`, against the challenge's script.

SCRIPT is a checkout of github.com/rachitsaluja/BraTS-2023-Metrics, and PYTHON an interpreter with its requirements.txt,
which needs Python 3.10. Both sides read the files and score three regions. Their imports are not timed.

    taskset -c 0 python -m benchmarks evaluation.brats2023 SCRIPT PYTHON
"""

import json
import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common.harness import Harness, Row, run_command
from nnunet_meta.commands.evaluate import evaluate
from tests.helpers.brats_pairs import METRICS_BY_COLUMN, PROTOCOLS_BY_CHALLENGE, SMALL_SHAPE, make_brats_pair
from tests.helpers.mask_files import write_masks

BRATS_SHAPE = (155, 240, 240)
_DRIVER = """
import json, sys, time, metrics
results = []
for arguments in json.loads(sys.argv[1]):
    start = time.process_time()
    table = metrics.get_LesionWiseResults(*arguments)
    results.append([table[sys.argv[2:]].values.tolist(), time.process_time() - start])
print(json.dumps(results))
"""


def compare_pairs(options: Namespace, shape: tuple[int, ...], seeds: range) -> Row:
    """`expected` has the script's scores by pair, region and column."""
    actual, calls, seconds = [], [], 0.0
    with TemporaryDirectory() as root:
        for seed in seeds:
            *masks, spacing, challenge = make_brats_pair(seed, shape)
            directories = [
                write_masks(Path(root, f"{seed}-{side}"), {"case": mask}, Spacing=spacing[::-1])
                for side, mask in enumerate(masks)
            ]
            start = time.process_time()
            regions = evaluate(*directories, protocol=PROTOCOLS_BY_CHALLENGE[challenge])["cases"]["case"]
            seconds += time.process_time() - start
            actual.append([[scores[metric] for metric in METRICS_BY_COLUMN.values()] for scores in regions.values()])
            calls.append([*(str(directory / "case.nii.gz") for directory in directories[::-1]), challenge])
        arguments = options.python, "-c", _DRIVER, json.dumps(calls), *METRICS_BY_COLUMN
        output = run_command(*arguments, environment={"PYTHONPATH": str(options.script)})
    expected, script_seconds = zip(*json.loads(output), strict=True)
    error = np.abs(np.subtract(expected, actual)).max()
    return {"expected": expected, "error": error, "seconds": seconds, "script_seconds": sum(script_seconds)}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("script", type=Path, metavar="SCRIPT", help="the directory with the challenge's metrics.py")
    parser.add_argument("python", type=Path, metavar="PYTHON", help="the interpreter that runs it")
    parser.add_argument("--pairs", type=int, default=60, help="the number of small pairs")
    parser.add_argument("--full-size-pairs", type=int, default=3, help="the number of pairs of 240x240x155 voxels")


def run_benchmark(options: Namespace, harness: Harness) -> None:
    # The seed sets the lesion count, and the first full-size pair has three.
    for shape, seeds in {SMALL_SHAPE: range(options.pairs), BRATS_SHAPE: range(3, 3 + options.full_size_pairs)}.items():
        if seeds:
            row = harness.measure({"shape": shape, "pairs": len(seeds)}, partial(compare_pairs, options, shape, seeds))
            print(
                f"{len(seeds)} pairs of {shape}: largest difference {row['error']:.1e}; {row['seconds']:.2f} "
                f"CPU-seconds against {row['script_seconds']:.2f}, {row['script_seconds'] / row['seconds']:.1f}x"
            )
