"""`nnunet-meta plan`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_meta.data.dataset import DEFAULT_PLANS
from nnunet_meta.options import DEFAULT_PLANS_NAME, PlanOptions
from nnunet_meta.recipe.method import DEFAULT_METHOD

__all__ = ["plan"]


def plan(
    dataset: int | str,
    configuration: str | Sequence[str] | None = None,
    *,
    name: str = DEFAULT_PLANS_NAME,
    method: str = DEFAULT_METHOD,
    set: Mapping[str, object] | Sequence[str] | None = None,
    base_plans: str = DEFAULT_PLANS,
    gpu_memory_target: float | None = None,
    groups: Path | str | None = None,
    new_splits: bool = False,
    start_from: int | str | None = None,
    pretrained: Path | str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write plans that contain a recipe, without a search, and preprocess the dataset for them.

    Args:
        dataset: Dataset ID or name.
        configuration: One or more nnU-Net configurations. Defaults to `3d_fullres` if the plans have it, else `2d`.
        name: Plans identifier.
        method: `auto`, or a published method.
        set: Fixed recipe keys, as a mapping or as `KEY=VALUE` strings.
        base_plans: Plans that the recipe is applied to.
        gpu_memory_target: GPU memory in GB that batch and patch size are reduced to fit.
        groups: Case-to-patient mapping: a table, or a regular expression over case names.
        new_splits: Create new folds, grouped by patient.
        start_from: Finished search whose recipe to transfer, as `DATASET[/NAME[/CONFIG]]`.
        pretrained: nnU-Net model directory, or one of its fold directories, to fine-tune. It sets the network.
        overwrite: First delete the plans, search and models of `name`.

    Returns:
        The plans file.

    Raises:
        UserError: If an argument, the recipe or the dataset is invalid, or `name` is taken.
    """
    options = PlanOptions.from_arguments(locals(), "plan")
    configurations = [configuration] if configuration is None or isinstance(configuration, str) else configuration
    # Imported after validation, as it loads torch.
    from nnunet_meta.workflows.plan import write_recipe_plans

    return write_recipe_plans(dataset, configurations, options)
