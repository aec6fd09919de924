"""The arguments of the commands that plan, search and train. Each takes those in its function's signature."""

from nnunet_meta.cli import common
from nnunet_meta.cli.common import MULTIPLE, Argument, Subcommands, add_command, define_argument

ARGUMENTS: dict[str, Argument] = {
    "dataset": common.add_dataset,
    "configuration": common.add_configuration,
    "name": common.add_name,
    "groups": common.add_groups,
    "seed": common.add_seed,
    "device": common.add_device,
    "storage": common.add_storage,
    "method": define_argument("--method", help="auto, or a published method"),
    "set": define_argument("--set", **MULTIPLE, metavar="KEY=VALUE", help="recipe overrides, e.g. lr=0.003"),
    "base_plans": define_argument("--base-plans", metavar="NAME", help="plans that the recipe is applied to"),
    "gpu_memory_target": define_argument(
        "--gpu-memory-target", type=float, metavar="GB", help="reduce batch and patch size to fit this GPU memory"
    ),
    "start_from": define_argument("--start-from", metavar="ID[/NAME[/CONFIG]]", help="search to warm-start from"),
    "pretrained": define_argument("--pretrained", metavar="MODEL", help="nnU-Net model or fold directory to fine-tune"),
    "new_splits": define_argument("--new-splits", action="store_true", help="create new folds, grouped by patient"),
    "overwrite": define_argument(
        "--overwrite", action="store_true", help="first delete the plans, search and models of this name"
    ),
    "budget": define_argument(
        "--budget", metavar="TIME", help="total wall-clock time, e.g. 20m or 8h (default: five full trainings)"
    ),
    "trials": define_argument("--trials", type=int, metavar="N", help="maximum candidate count, baseline included"),
    "workers": define_argument("--workers", type=int, metavar="N", help="number of concurrent trainings"),
    "sampler": define_argument("--sampler", help="auto, pso, ga, pso-ga, aging-ga, cso, sma, sca, ssho, tpe or random"),
    "space": define_argument("--space", metavar="FILE", help="search space, a TOML file of ranges and choices"),
    "paper_protocol": define_argument(
        "--paper-protocol", action="store_true", help="use the search protocol of the method's paper"
    ),
    "max_parameters": define_argument(
        "--max-parameters", type=float, metavar="N", help="maximum parameter count of a network, e.g. 2e6"
    ),
    "max_prediction_time": define_argument(
        "--max-prediction-time", metavar="TIME", help="maximum estimated prediction time per case, e.g. 5s"
    ),
    "hang_after": define_argument("--hang-after", metavar="TIME", help="timeout for a trial that makes no progress"),
    "tensorboard": define_argument("--tensorboard", action="store_true", help="log the trials for TensorBoard"),
    "folds": define_argument(
        "-f", dest="folds", type=int, **MULTIPLE, metavar="FOLD", help="folds to train; fold 0 is always included"
    ),
    "seeds": define_argument("--seeds", type=int, metavar="N", help="repeat the final trainings with N seeds"),
    "npz": define_argument("--npz", action="store_true", help="store the validation probabilities, for ensembles"),
    "test_fraction": define_argument(
        "--test-fraction", type=float, metavar="F", help="fraction of training patients to add to the test set"
    ),
    "baseline": define_argument(
        "--baseline",
        metavar="DIR|equal-time",
        help="finished model to compare with, or equal-time to train nnU-Net's recipe as long as the model",
    ),
    "nested": define_argument(
        "--nested", action="store_true", help="nested cross-validation: one search per outer fold (all, or those of -f)"
    ),
    "no_search": define_argument(
        "--no-search", action="store_true", help="train one recipe for the whole budget, with no search"
    ),
    "recipe": define_argument("--recipe", help="recipe of --no-search: fast, or stock for nnU-Net's (default: fast)"),
    "dry_run": define_argument("--dry-run", action="store_true", help="only print epochs, folds, time and disk use"),
    "methods": define_argument(
        "methods",
        nargs="*",
        metavar="METHOD[:KEY=VALUE...]",
        help="methods to compare (default: all); KEY is a recipe key, sampler or trials",
    ),
    "ablations": define_argument("--ablations", action="store_true", help="add the methods' published ablations"),
    "partition": define_argument("--partition", metavar="NAME", help="submit SLURM jobs to this partition"),
    "time_limit": define_argument(
        "--time-limit", metavar="TIME", help="wall-clock limit per SLURM job, e.g. 4h; the job then saves and requeues"
    ),
    "gpus": define_argument(
        "--gpus", type=int, metavar="N", help="total GPUs, one per SLURM job (default: one per worker)"
    ),
    "cores": define_argument(
        "--cores",
        type=int,
        metavar="N",
        help="CPU cores per SLURM job (default: {nnunet_meta.options:DEFAULT_CORES_PER_GPU} with a GPU, else one)",
    ),
    "sbatch": define_argument(
        "--sbatch", **MULTIPLE, metavar="KEY=VALUE", help="further sbatch options, e.g. mem=64G account=lab"
    ),
}
_DEMO_ARGUMENTS = {
    "output": define_argument("-o", dest="output", metavar="DIR", help="output directory"),
    "budget": define_argument(
        "--budget",
        metavar="TIME",
        help="total wall-clock time (default: {nnunet_meta.commands.demo:DEFAULT_BUDGET}, or more on a slow machine)",
    ),
    "overwrite": define_argument("--overwrite", action="store_true", help="restart the search instead of resuming"),
}
_PLAN_ARGUMENTS = {
    "configuration": define_argument(
        "-c", dest="configuration", **MULTIPLE, metavar="CONFIG", help=common.CONFIGURATION_HELP
    )
}


def add_commands(subcommands: Subcommands) -> None:
    demo = add_command(
        subcommands, "demo", "run the whole pipeline on synthetic data, with no setup", "nnunet_meta.commands.demo:demo"
    )
    run = add_command(
        subcommands, "run", "plan, preprocess, search, train, postprocess and test", "nnunet_meta.commands.run:run"
    )
    contest = add_command(
        subcommands,
        "contest",
        "compare several methods at equal budgets, in one report",
        "nnunet_meta.commands.contest:contest",
        "nnunet_meta.workflows.results:format_contest",
    )
    plan = add_command(
        subcommands, "plan", "write plans that contain a recipe, without a search", "nnunet_meta.commands.plan:plan"
    )
    search = add_command(
        subcommands,
        "search",
        "search for a recipe; the same command resumes or joins the search",
        "nnunet_meta.commands.search:search",
    )
    status = add_command(
        subcommands,
        "status",
        "show a search's progress, best recipe, failures and jobs",
        "nnunet_meta.commands.status:status",
        "nnunet_meta.commands.status:format_status",
    )
    common.add_json(status)
    cancel = add_command(
        subcommands, "cancel", "cancel a search's SLURM jobs; it can be resumed", "nnunet_meta.commands.cancel:cancel"
    )

    demo.argument_table = ARGUMENTS | _DEMO_ARGUMENTS
    plan.argument_table = ARGUMENTS | _PLAN_ARGUMENTS
    for parser in (run, contest, search, status, cancel):
        parser.argument_table = ARGUMENTS
