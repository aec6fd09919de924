"""Correctness checks of every CUDA path, on synthetic data. The exit code is the number of failures."""

import gc
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import islice
from tempfile import TemporaryDirectory
from typing import get_args
from unittest.mock import patch

import torch

from benchmarks.common.harness import Harness, Row, use_temporary_directories
from benchmarks.common.synthetic_dataset import write_synthetic_dataset
from benchmarks.common.training import create_recipe_trainer
from benchmarks.gpu.device import prepare_gpu
from nnunet_meta.nnunet_compat import find_checkpoint
from nnunet_meta.recipe.method import list_method_names, load_method
from nnunet_meta.recipe.paper_recipe import apply_method
from nnunet_meta.recipe.resolver import BasePlans
from nnunet_meta.recipe.schema import Optimizer, Recipe
from nnunet_meta.search.trial_log import FailureCause
from nnunet_meta.search.workers.trial_runner import classify_error
from nnunet_meta.training.cuda import is_feature_enabled
from nnunet_meta.training.cuda.fused_blocks import fuse_blocks
from nnunet_meta.training.data.patches import CropWindows
from nnunet_meta.training.data.prefetch import iterate_batches
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.utils.environment import override_environment, suppress_stdout
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.parallel import count_usable_cores

MAX_WORKER_COUNT = 8
SHORT_TRAINING = {"epochs": 4, "iterations_per_epoch": 8, "val_iterations_per_epoch": 1, "seed": 0}
SMALL_RECIPE = SHORT_TRAINING | {"filters": 8, "max_filters": 32}


def create_trainer(base: BasePlans, name: str = "Checked", device: str = "cuda", **keys: object) -> RecipeTrainer:
    return create_recipe_trainer(base, base.resolve_recipe(Recipe(**keys)), device, name)


def run_training(trainer: RecipeTrainer, *, expect_replay: bool = True) -> list[float]:
    """Return the loss of each epoch."""
    trainer.progress.force_plot = lambda _: None
    with patch("torch.cuda.CUDAGraph.replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay) as replay:
        trainer.run_training()
    assert replay.called == (expect_replay and trainer.unwrapped_network.can_replay and is_feature_enabled("replay"))
    return trainer.logger.get_value("train_losses", step=None)


def check_training(base: BasePlans, method: str = "auto", **keys: object) -> None:
    configuration = apply_method(base, method, Recipe(**keys), batch_size=2, with_length=False)
    losses = run_training(trainer := create_recipe_trainer(base, configuration, "cuda"))
    assert losses[-1] < losses[0], losses
    assert trainer.score_cases(trainer.do_split()[1]).soft_dice > 0


def check_method(base: BasePlans, method: str) -> None:
    """Every method learns within a few steps at this rate, and none needs a download or raw images."""
    keys = {"pretrained": []} if load_method(method).recipe.pretrained else {}
    check_training(base, method, **SHORT_TRAINING, optimizer="adam", lr=1e-3, preprocessing="stock", **keys)


def check_compilation(base: BasePlans) -> None:
    with override_environment(nnUNet_compile="true"):
        check_training(base, **SMALL_RECIPE, optimizer="muon", depth=3)


def check_replay_matches_eager_steps(base: BasePlans, **keys: object) -> None:
    losses = run_training(trainer := create_trainer(base, **SMALL_RECIPE, **keys))
    with override_environment(nnUNet_meta_replay="false"):
        expected = run_training(create_trainer(base, "Eager", **SMALL_RECIPE, **keys))
    torch.testing.assert_close(torch.tensor(losses), torch.tensor(expected), atol=0.03, rtol=0)
    trainer.load_checkpoint(str(find_checkpoint(trainer.output_folder)))
    assert all(isinstance(group["lr"], float) for group in trainer.optimizer.param_groups)


def check_replay_skips_overflow(base: BasePlans, optimizer: str) -> None:
    trainer = create_trainer(base, **SMALL_RECIPE, optimizer=optimizer)
    trainer.on_train_start()
    for step, batch in enumerate(islice(trainer.dataloader_train, 12)):
        # Without `detach`, the copies would bind the parameters' autograd nodes to this stream and break the capture.
        previous_weights = [weight.detach().clone() for weight in trainer.network.parameters()]
        overflows = step in (0, 8)
        trainer.train_step(batch | {"data": batch["data"] * (1e9 if overflows else 1)})
        if overflows or step == 11:
            assert all(map(torch.equal, previous_weights, trainer.network.parameters(), strict=True)) == overflows
    assert all(weight.isfinite().all() for weight in trainer.network.parameters())
    trainer.close_loaders()


def check_batches_match_cpu(base: BasePlans, augmentation: str) -> None:
    """Both before and after the cases are uploaded."""

    def load_batches(device: str) -> list[JsonDict]:
        trainer = create_trainer(base, device=device, seed=0, augmentation=augmentation)
        trainer._set_batch_size_and_oversample()
        generator = trainer.create_batch_generator(trainer.do_split()[0], training=True)
        generator.batches_per_block = 8
        with patch("torch.randn_like", torch.ones_like):
            return list(islice(iterate_batches(generator, 0, thread_count=2), 40))

    with patch.object(CropWindows, "gather_crops", autospec=True, side_effect=CropWindows.gather_crops) as gather:
        for expected, batch in zip(load_batches("cpu"), load_batches("cuda"), strict=True):
            assert (expected["target"][0] != batch["target"][0].cpu()).float().mean() < 1e-3
            assert (expected["data"] - batch["data"].cpu()).abs().mean() < 1e-3
    assert gather.called == is_feature_enabled("device_cases")


def check_fused_blocks(base: BasePlans, **keys: object) -> None:
    """In half precision, their gradients are about as close to float64's as those of torch's layers."""
    trainer = create_trainer(base, seed=0, **keys)
    with patch("nnunet_meta.training.step.fuse_blocks"), override_environment(nnUNet_compile="false"):
        trainer.initialize()
    unfused, batch = trainer.network, next(trainer.create_loader(trainer.do_split()[0], training=True))
    fuse_blocks(fused := deepcopy(unfused))

    def compute_gradient(network: torch.nn.Module) -> torch.Tensor:
        with torch.autocast("cuda"):
            loss = trainer.loss(network(batch["data"].to(next(network.parameters()))), batch["target"])
        (1024 * loss).backward()
        return torch.cat([weight.grad.flatten() for weight in network.parameters() if weight.grad is not None])

    expected = compute_gradient(deepcopy(unfused).double())
    errors = [float((compute_gradient(network) - expected).norm() / expected.norm()) for network in (fused, unfused)]
    assert errors[0] < 1.5 * errors[1], errors


def check_capture_fallback(base: BasePlans) -> None:
    trainer = create_trainer(base, "Uncapturable", **SMALL_RECIPE, dropout=0.1)
    trainer.initialize()
    trainer.loss.register_forward_hook(lambda _module, _inputs, loss: loss * (loss.item() != 0))
    losses = run_training(trainer, expect_replay=False)
    assert losses[-1] < losses[0], losses
    # A later training captures again, and freed memory still returns to the driver.
    check_training(base, **SMALL_RECIPE)
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 2**30, torch.cuda.memory_reserved()


def check_distributed_training(base: BasePlans) -> None:
    """With one rank, which still reduces every gradient."""
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with override_environment(LOCAL_RANK=0):
            trainer = create_trainer(base, **SMALL_RECIPE, optimizer="muon")
            losses = run_training(trainer, expect_replay=False)
        assert trainer.is_ddp
        assert losses[-1] < losses[0], losses
    finally:
        torch.distributed.destroy_process_group()


def check_training_after_out_of_memory(base: BasePlans) -> None:
    failure = None
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    try:
        run_training(create_trainer(base, "Large", **SHORT_TRAINING, batch_size=1024))
    except RuntimeError as error:
        failure = classify_error(error, is_device_shared=False).failure
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failure == FailureCause.OUT_OF_MEMORY, failure
    check_training(base, **SMALL_RECIPE)


def list_checks(plans_2d: BasePlans, plans_3d: BasePlans) -> dict[str, Callable[[], None]]:
    checks = {"torch.compile": partial(check_compilation, plans_2d)}
    for kind, base in (("2d", plans_2d), ("3d", plans_3d)):
        for method in list_method_names():
            checks[f"{method} in {kind}"] = partial(check_method, base, method)
        for name in ("standard", "pso-ga-unet"):
            checks[f"augmentation={name} in {kind}"] = partial(check_batches_match_cpu, base, name)
    for key, value in [
        ("precision", "bfloat16"),
        ("architecture", "resenc"),
        ("loss", "boundary"),
        ("loss", "focal"),
        ("dropout", 0.1),
        ("norm", "batch"),
        ("augmentation", "stock"),
    ]:
        checks[f"{key}={value}"] = partial(check_training, plans_3d, **SMALL_RECIPE, optimizer="muon", **{key: value})
    for name in get_args(Optimizer):
        checks[f"replay with {name}"] = partial(
            check_replay_matches_eager_steps, plans_2d, optimizer=name, norm="batch"
        )
    for name in ("sgd", "muon", "rmsprop"):
        checks[f"overflow with {name}"] = partial(check_replay_skips_overflow, plans_2d, name)
    return checks | {
        "replay with fused blocks": partial(check_replay_matches_eager_steps, plans_3d),
        "fused blocks in 2d": partial(check_fused_blocks, plans_2d, filters=12, activation="elu"),
        "fused blocks in 3d": partial(check_fused_blocks, plans_3d),
        "fused residual blocks": partial(check_fused_blocks, plans_3d, architecture="resenc", filters=8),
        "distributed": partial(check_distributed_training, plans_3d),
        "out of memory": partial(check_training_after_out_of_memory, plans_2d),
        "capture fallback": partial(check_capture_fallback, plans_2d),
    }


def run_check(check: Callable[[], None]) -> Row:
    torch.set_num_threads(1)
    try:
        with (
            TemporaryDirectory() as results_directory,
            override_environment(nnUNet_results=results_directory, nnUNet_n_proc_DA=2),
            suppress_stdout(),
        ):
            check()
    except Exception:
        return {"failure": traceback.format_exc()}
    finally:
        gc.collect()
        torch.cuda.empty_cache()
    return {"failure": None}


def run_benchmark(options: Namespace, harness: Harness) -> None:
    system = prepare_gpu()
    labels = {"background": 0, "a": 1, "b": 2, "c": 3, "ignore": 4}
    with use_temporary_directories():
        checks = list_checks(
            write_synthetic_dataset("Dataset101_Synthetic2d", (64, 64), 1, 4),
            write_synthetic_dataset("Dataset102_Synthetic3d", (32, 32, 32), 2, 2, labels=labels),
        )
        jobs = [(system | {"check": name}, partial(run_check, check)) for name, check in checks.items()]
        rows = harness.measure_in_processes(jobs, min(MAX_WORKER_COUNT, count_usable_cores()))
    for row in rows:
        print(f"{row['check']}: {row['failure'] or 'ok'}")
    if failure_count := sum(bool(row["failure"]) for row in rows):
        sys.exit(failure_count)
