"""Each method's estimated GPU memory against the measured peak, on nnU-Net's plan for BraTS.

    python -m benchmarks training.network_memory

It requires a GPU. The peak is torch's count of all tensors, over whole training steps in mixed precision.
"""

from argparse import ArgumentParser, Namespace
from functools import partial

import numpy as np
import torch

from benchmarks.common.harness import Harness, Row, print_row, use_temporary_directories
from nnunet_meta.recipe.method import list_method_names, load_method
from nnunet_meta.recipe.network import build_network
from nnunet_meta.recipe.paper_recipe import resolve_request
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.stored import RecipeRequest
from nnunet_meta.testing.plans import build_synthetic_plans
from nnunet_meta.utils.environment import override_environment, suppress_stdout
from nnunet_meta.utils.parallel import count_usable_cores
from nnunet_meta.utils.plugins import load_plugin

CHANNEL_COUNT = CLASS_COUNT = 4


def measure_peak_memory(method: str) -> Row:
    torch.set_num_threads(count_usable_cores())
    base = build_synthetic_plans((128, 128, 128), channels=CHANNEL_COUNT, classes=CLASS_COUNT)
    overrides = Recipe(pretrained=()) if load_method(method).recipe.pretrained else Recipe()
    configuration = resolve_request(base, RecipeRequest(method=method, set=overrides))
    patch_size, batch_size = configuration["patch_size"], configuration["batch_size"]
    estimate = base.measure_network(configuration).estimate_bytes(batch_size)

    with use_temporary_directories(), suppress_stdout():
        plans = base.build_plans(configuration, "memory")
        trainer_class = load_plugin("trainer", load_method(method).trainer)
        trainer = trainer_class(plans, base.configuration_name, 0, base.dataset_json, torch.device("cuda"))
        with override_environment(nnUNet_compile="false"):
            trainer.loss = trainer._build_loss()
    trainer.network = build_network(configuration, CHANNEL_COUNT, CLASS_COUNT, deep_supervision=True).cuda()
    trainer.optimizer = trainer.configure_optimizers()[0]
    shapes = (trainer._get_deep_supervision_scales() * np.array(patch_size)).round().astype(int)
    targets = [torch.randint(CLASS_COUNT, (batch_size, 1, *shape), dtype=torch.int16) for shape in shapes]
    # The first step allocates the optimizer's state, so only the second step's peak includes it.
    for _ in range(2):
        trainer.train_step({"data": torch.randn(batch_size, CHANNEL_COUNT, *patch_size), "target": targets})
    batch = f"{batch_size} of {'x'.join(map(str, patch_size))}"
    return {"batch": batch, "estimated_bytes": estimate, "peak_bytes": torch.cuda.max_memory_allocated()}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("methods", nargs="*", default=list_method_names())
    parser.add_argument("--workers", type=int, default=1)


def run_benchmark(options: Namespace, harness: Harness) -> None:
    jobs = [({"method": method}, partial(measure_peak_memory, method)) for method in options.methods]
    print_row("method", "patches", "estimate (GB)", "peak (GB)", "ratio")
    for row in harness.measure_in_processes(jobs, options.workers, max_tasks_per_child=1):
        estimate, peak = row["estimated_bytes"] / 2**30, row["peak_bytes"] / 2**30
        print_row(f"`{row['method']}`", row["batch"], f"{estimate:.2f}", f"{peak:.2f}", f"{estimate / peak:.2f}")
