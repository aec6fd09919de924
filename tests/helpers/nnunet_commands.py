"""nnU-Net's commands, called at their entry points in this process. A new process for each would take seconds."""

import multiprocessing.dummy
import multiprocessing.pool  # It binds `get_context` on import, which must not be the patched one.
from importlib.metadata import entry_points
from unittest.mock import patch

import SimpleITK as sitk
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_meta.utils.environment import override_environment


def run_nnunet_command(command, *arguments):
    """Its process pools are replaced by thread pools."""
    (entry,) = entry_points(group="console_scripts", name=command)
    with (
        patch("sys.argv", [command, *map(str, arguments)]),
        patch("multiprocessing.get_context", lambda _: multiprocessing.dummy),
        patch("multiprocessing.cpu_count", lambda: 1),
        override_environment(nnUNet_n_proc_DA=0),
    ):
        entry.load()()
    torch.set_num_threads(1)


def limit_to_two_steps():
    """Within the block, every trainer in this process trains one epoch of two steps."""
    initialize = nnUNetTrainer.initialize

    def initialize_briefly(trainer):
        trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 1, 2, 1
        initialize(trainer)

    return patch.object(nnUNetTrainer, "initialize", initialize_briefly)


def run_nnunet_predict(dataset, output, trainer, plans, configuration, *flags):
    model = ("-d", dataset.id, "-tr", trainer, "-p", plans, "-c", configuration, "-f", 0, "-device", "cpu")
    run_nnunet_command(
        "nnUNetv2_predict", "-i", dataset.raw / "imagesTs", "-o", output, *model, "-npp", 0, "-nps", 0, *flags
    )
    return output


def read_image_signatures(directory, suffix=".nii.gz"):
    """Each file's voxels and geometry, in a form that compares."""
    images = {path.name: sitk.ReadImage(path) for path in directory.glob(f"*{suffix}")}
    assert images
    return {
        name: (sitk.Hash(image), image.GetSize(), image.GetSpacing(), image.GetOrigin(), image.GetDirection())
        for name, image in images.items()
    }
