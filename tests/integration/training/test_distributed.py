"""`nnUNetv2_train -num_gpus 2`, with two CPU processes in place of the GPUs."""

import os
from importlib import import_module
from importlib.metadata import entry_points
from unittest.mock import patch

import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from nnunet_meta.commands.plan import plan
from nnunet_meta.utils.plugins import load_plugin
from tests.helpers.forkserver import shorten_fixed_costs
from tests.helpers.shallow_networks import limit_tuning_trials, use_shallow_backbones
from tests.helpers.support import CPU, SHORT_TRAINING, TINY_RECIPE, build_trainer, flatten_weights

TRAINERS = [entry.name for entry in entry_points(group="nnunet_meta.trainers")]
SMALL_RECIPES = {
    "ga-unet3plus": {"filters": 4, "scale_filters": 4},
    "cso-resnet-unet": {"encoder": "resnet18", "filters": 8},
    None: TINY_RECIPE | {"optimizer": "muon", "early_stopping": 1},
}


@use_shallow_backbones()
@limit_tuning_trials()
def train_on_rank(rank, rendezvous_file, plans, environment):
    os.environ.update(environment)
    shorten_fixed_costs()
    distributed.init_process_group("gloo", f"file://{rendezvous_file}", rank=rank, world_size=2)
    torch.set_num_threads(1)
    # nnU-Net assumes a GPU here, and torch synchronizes batch norm only there.
    import_module("nnunetv2.training.nnUNetTrainer.nnUNetTrainer").DDP = lambda net, **_: DistributedDataParallel(net)
    torch.nn.SyncBatchNorm.convert_sync_batchnorm = lambda network: network

    torch.cuda.set_device = lambda _: None
    # As under torchrun on two nodes with one GPU each.
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")

    def build_cpu_trainer(name):
        with patch("torch.cuda.is_available", return_value=True), patch("torch.cuda.device_count", return_value=1):
            trainer = build_trainer(plans[name], trainer=name, device=torch.device("cuda"))
        trainer.device, trainer.grad_scaler = CPU, None
        trainer.progress.plot_progress_png = lambda _: None
        return trainer

    for name in plans:
        trainer = build_cpu_trainer(name)
        trainer.initialize()
        before = flatten_weights(trainer.network)
        batch = next(trainer.create_loader(trainer.do_split()[0], training=True))["data"]
        distributed.broadcast(first_batch := batch.clone(), 0)
        assert torch.equal(batch, first_batch) == (rank == 0), name
        trainer.run_training()
        distributed.barrier()
        weights = flatten_weights(trainer.network)
        distributed.broadcast(first := weights.clone(), 0)
        assert (trainer.is_ddp, trainer.batch_size) == (True, 2), name
        assert torch.equal(weights, first), name
        assert not torch.equal(weights, before), name
        maybe_load_checkpoint(reloaded := build_cpu_trainer(name), continue_training=False, validation_only=True)
        assert torch.equal(flatten_weights(reloaded.network), weights), name
    distributed.destroy_process_group()


@use_shallow_backbones()
def test_ddp_ranks_draw_different_batches_and_keep_equal_weights(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    plans = {}
    for name in TRAINERS:
        keys = (
            SHORT_TRAINING
            | SMALL_RECIPES.get(load_plugin("trainer", name).method, {"filters": 8})
            | {"batch_size": 4, "seed": 0, "oversampling": 0}
        )
        method = load_plugin("trainer", name).method or "auto"
        plans[name] = plan(1, name=f"Of{name}", method=method, set=keys | {"preprocessing": "stock"})
    arguments = (tmp_path / "rendezvous", plans, dict(os.environ))
    torch.multiprocessing.start_processes(train_on_rank, arguments, nprocs=2, start_method="forkserver")
