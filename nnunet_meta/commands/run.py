"""`nnunet-meta run`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_meta.data.dataset import DEFAULT_PLANS
from nnunet_meta.options import DEFAULT_PLANS_NAME, DEFAULT_SEED, RunOptions, parse_slurm_options
from nnunet_meta.recipe.method import DEFAULT_METHOD
from nnunet_meta.utils.interpreter import record_command_start
from nnunet_meta.workflows.results import RunResult

__all__ = ["run"]


@record_command_start()
def run(
    dataset: int | str,
    *,
    configuration: str | None = None,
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
    budget: str | None = None,
    trials: int | None = None,
    workers: int | None = None,
    seed: int = DEFAULT_SEED,
    device: str | None = None,
    sampler: str | None = None,
    space: Path | str | None = None,
    paper_protocol: bool = False,
    max_parameters: float | None = None,
    max_prediction_time: str | None = None,
    hang_after: str | None = None,
    tensorboard: bool = False,
    storage: str | None = None,
    folds: Sequence[int] | None = None,
    seeds: int = 1,
    npz: bool = False,
    test_fraction: float | None = None,
    baseline: Path | str | None = None,
    nested: bool = False,
    no_search: bool = False,
    recipe: str | None = None,
    dry_run: bool = False,
    partition: str | None = None,
    time_limit: str | None = None,
    gpus: int | None = None,
    cores: int | None = None,
    sbatch: Sequence[str] | None = None,
) -> RunResult:
    """Plan, preprocess, search, train, postprocess, test and report within a time budget. The same call resumes.

    Args:
        dataset: Dataset ID or name.
        configuration: nnU-Net configuration. Defaults to `3d_fullres` if the plans have it, else `2d`.
        name: Plans identifier.
        method: `auto`, or a published method.
        set: Fixed recipe keys, as a mapping or as `KEY=VALUE` strings.
        base_plans: Plans that the recipe is applied to.
        gpu_memory_target: GPU memory in GB that batch and patch size are reduced to fit.
        groups: Case-to-patient mapping: a table, or a regular expression over case names.
        new_splits: Create new folds, grouped by patient.
        start_from: Finished search to warm-start from, as `DATASET[/NAME[/CONFIG]]`.
        pretrained: nnU-Net model directory, or one of its fold directories, to fine-tune. It sets the network.
        overwrite: First delete the plans, search and models of `name`.
        budget: Total wall-clock time, e.g. `8h`. Defaults to five full trainings.
        trials: Maximum number of candidates, baseline included.
        workers: Number of concurrent trainings. Defaults to one per GPU, or up to two on a CPU.
        seed: Random seed.
        device: `cuda`, `mps` or `cpu`. Defaults to the first available.
        sampler: Sampler name. Defaults to the method's.
        space: TOML file of the search space. Defaults to the method's.
        paper_protocol: Use the search protocol of the method's paper. Excludes `budget`.
        max_parameters: Maximum parameter count of a network.
        max_prediction_time: Maximum estimated prediction time per case, e.g. `5s`.
        hang_after: Timeout for a trial that makes no progress, e.g. `15m`.
        tensorboard: Whether to log the trials for TensorBoard, in `tensorboard/` of the search's directory.
        storage: PostgreSQL URL. Defaults to files in the search directory.
        folds: Folds to train beside fold 0, or the outer folds of `nested`.
        seeds: Number of seeds that repeat the final trainings, which share `budget`.
        npz: Store the model's validation probabilities, which ensembles are fitted on.
        test_fraction: Fraction of training patients to add to the test set.
        baseline: Finished model directory to compare with, or `equal-time` to train nnU-Net's recipe as long as the
            model. By default, a baseline trains only if its full training costs a quarter of the budget or less.
        nested: Run a nested cross-validation, with one search per outer fold.
        no_search: Train one recipe for the whole budget, with no search. Without `budget`, the fast recipe
            gets a fifth of the compute of nnU-Net's full training, and `stock` all of it.
        recipe: The recipe of `no_search`: `fast`, or `stock` for nnU-Net's. Defaults to `fast`.
        dry_run: Return the plan, and store nothing.
        partition: SLURM partition to submit jobs to, instead of running locally.
        time_limit: Wall-clock limit per SLURM job, e.g. `4h`. Required with `partition`.
        gpus: Total GPUs, one per SLURM job. Defaults to one per worker.
        cores: CPU cores per SLURM job.
        sbatch: Further sbatch options, e.g. `["mem=64G"]`.

    Returns:
        A `RunReport`, or a `NestedRunReport` with `nested`. A dry run returns a `SearchPlan`, a list of them with
        `nested`, or a `SubmissionPlan` with `partition`. None if the call submitted jobs, or only contributed trials
        to a search in another `nnUNet_results`.

    Raises:
        UserError: If an argument or the dataset is invalid, `name` is taken, or `budget` is too small.
    """
    arguments = locals()
    slurm_options, options = parse_slurm_options(arguments), RunOptions.from_arguments(arguments, "run")
    # Imported after validation, as it loads torch.
    from nnunet_meta.workflows.run import start_run

    return start_run(dataset, options, slurm_options)
