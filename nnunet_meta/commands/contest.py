"""`nnunet-meta contest`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_meta.data.dataset import DEFAULT_PLANS
from nnunet_meta.exceptions import UserError
from nnunet_meta.options import DEFAULT_PLANS_NAME, DEFAULT_SEED, RunOptions
from nnunet_meta.workflows.method_spec import parse_method_specs
from nnunet_meta.workflows.results import ContestPlan, ContestResult

__all__ = ["contest"]


def contest(
    dataset: int | str,
    methods: Sequence[str] = (),
    *,
    ablations: bool = False,
    configuration: str | None = None,
    name: str = DEFAULT_PLANS_NAME,
    set: Mapping[str, object] | Sequence[str] | None = None,
    base_plans: str = DEFAULT_PLANS,
    gpu_memory_target: float | None = None,
    groups: Path | str | None = None,
    new_splits: bool = False,
    overwrite: bool = False,
    budget: str | None = None,
    trials: int | None = None,
    workers: int | None = None,
    seed: int = DEFAULT_SEED,
    device: str | None = None,
    test_fraction: float | None = None,
    dry_run: bool = False,
) -> ContestResult | ContestPlan:
    """Run several methods and the baseline with equal budgets and splits, and compare them on the test cases.

    Args:
        dataset: Dataset ID or name.
        methods: Each as `METHOD[:KEY=VALUE...]`, where KEY is a recipe key, `sampler` or `trials`. Defaults to all.
        ablations: Add the methods' published ablations.
        configuration: nnU-Net configuration. Defaults to `3d_fullres` if the plans have it, else `2d`.
        name: Prefix of the methods' plans identifiers.
        set: Fixed recipe keys, as a mapping or as `KEY=VALUE` strings.
        base_plans: Plans that the recipe is applied to.
        gpu_memory_target: GPU memory in GB that batch and patch size are reduced to fit.
        groups: Case-to-patient mapping: a table, or a regular expression over case names.
        new_splits: Create new folds, grouped by patient.
        overwrite: First delete the plans, search and models of `name`.
        budget: Wall-clock time per method, e.g. `2h`. Required.
        trials: Maximum number of candidates, baseline included.
        workers: Number of concurrent trainings. Defaults to one per GPU, or up to two on a CPU.
        seed: Random seed.
        device: `cuda`, `mps` or `cpu`. Defaults to the first available.
        test_fraction: Fraction of training patients to add to the test set.
        dry_run: Return the plan, and store nothing.

    Returns:
        The leaderboard, with the baseline as its first row. A dry run returns a `ContestPlan`.

    Raises:
        UserError: If an argument or the dataset is invalid, there are no test cases, or `budget` is too small.
    """
    options = RunOptions.from_arguments(locals(), "contest")
    if options.budget is None:
        raise UserError("contest requires --budget, the time per method, e.g. --budget 2h.")
    specs = parse_method_specs([methods] if isinstance(methods, str) else methods, ablations=ablations)
    # Imported after validation, as it loads torch.
    from nnunet_meta.workflows.method_comparison import compare_methods

    return compare_methods(dataset, specs, options)
