"""Times one tile of nnU-Net's planned network in the layers of `predict`, PyTorch, onnxruntime and OpenVINO.

    pip install --no-deps openvino
    taskset -c 0 python -m benchmarks inference.backends

Without `--no-deps`, pip would downgrade NumPy and install OpenVINO's telemetry. The times exclude the ONNX export.
"""

from argparse import Namespace
from collections.abc import Callable
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import onnxruntime
import torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

from benchmarks.common.harness import Harness, print_timings
from nnunet_meta.inference.optimization import optimize_for_inference
from nnunet_meta.testing.plans import build_synthetic_plans

PATCH_SIZES = (40, 56, 40), (512, 512), (96, 96, 96)


def create_sides(patch_size: tuple[int, ...], path: Path) -> dict[str, Callable[[], object]]:
    architecture = build_synthetic_plans(patch_size).configuration["architecture"]
    network, tile = get_network_from_plans(*architecture.values(), 1, 3, True, False), torch.randn(1, 1, *patch_size)
    torch.onnx.export(network.eval(), (tile,), path, input_names=["image"], dynamo=False)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, session_options)
    compiled = import_module("openvino").Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": 1})
    optimized = optimize_for_inference(deepcopy(network), torch.device("cpu"))
    return {
        "nnunet-meta": lambda: optimized(tile),
        "PyTorch": lambda: network(tile),
        "onnxruntime": lambda: session.run(None, {"image": tile.numpy()}),
        "OpenVINO": lambda: compiled(tile.numpy()),
    }


def run_benchmark(options: Namespace, harness: Harness) -> None:
    torch.set_num_threads(1)
    for patch_size in PATCH_SIZES:
        with TemporaryDirectory() as directory, torch.no_grad():
            sides = create_sides(patch_size, Path(directory, "network.onnx"))
            print_timings(str(patch_size), harness.time_interleaved({"patch": patch_size}, sides, round_count=3))
