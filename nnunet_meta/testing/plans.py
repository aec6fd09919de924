"""Plans as nnU-Net would write them for a patch, without a dataset."""

from collections.abc import Sequence

from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunet_meta.recipe.resolver import BasePlans


def build_synthetic_plans(
    patch: Sequence[int], spacing: Sequence[float] | None = None, *, channels: int = 1, classes: int = 2, batch: int = 2
) -> BasePlans:
    dimensions, spacing = len(patch), list(spacing or [1.0] * len(patch))
    _, strides, kernels, _, _ = get_pool_and_conv_props(spacing, patch, 4, 999)
    stages, name = len(strides), "2d" if dimensions == 2 else "3d_fullres"
    arguments = {
        "n_stages": stages,
        "features_per_stage": [min(512 if dimensions == 2 else 320, 32 * 2**stage) for stage in range(stages)],
        "conv_op": f"torch.nn.Conv{dimensions}d",
        "kernel_sizes": [list(kernel) for kernel in kernels],
        "strides": [list(stride) for stride in strides],
        "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [2] * (stages - 1),
        "conv_bias": True,
        "norm_op": f"torch.nn.InstanceNorm{dimensions}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    configuration = {
        "data_identifier": f"nnUNetPlans_{name}",
        "preprocessor_name": "DefaultPreprocessor",
        "use_mask_for_norm": [False] * channels,
        **{f"resampling_fn_{kind}": "resample_data_or_seg_to_shape" for kind in ("data", "seg")},
        **{f"resampling_fn_{kind}_kwargs": {"is_seg": kind == "seg"} for kind in ("data", "seg")},
        "batch_size": batch,
        "batch_dice": dimensions == 2,
        "patch_size": list(patch),
        "median_image_size_in_voxels": list(patch),
        "spacing": spacing,
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    plans = {
        "dataset_name": "Dataset999_None",
        "plans_name": "nnUNetPlans",
        "original_median_shape_after_transp": [1, *patch][-3:],
        "image_reader_writer": "SimpleITKIO",
        "label_manager": "LabelManager",
        "configurations": {name: configuration},
    }
    dataset_json = {
        "channel_names": {str(index): "MR" for index in range(channels)},
        "labels": {"background": 0} | {f"label{index}": index for index in range(1, classes)},
        "numTraining": 100,
    }
    return BasePlans(plans, name, dataset_json)
