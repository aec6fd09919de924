"""`nnunet-meta demo`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nnunet_meta.holdout.result import RunReport
from nnunet_meta.options import EQUAL_TIME, RunOptions
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.utils.interpreter import record_command_start

__all__ = ["demo"]

DEFAULT_BUDGET = "170s"


@record_command_start()
def demo(
    output: Path | str = "nnunet-meta-demo",
    budget: str | None = None,
    *,
    trials: int | None = None,
    set: Mapping[str, object] | Sequence[str] | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> RunReport:
    """Call `run` on synthetic phantoms, with an equal-time baseline. The same call resumes.

    Args:
        output: Output directory. It contains the demo's own `nnUNet_raw`, `nnUNet_preprocessed` and `nnUNet_results`.
        budget: Total wall-clock time. Defaults to `DEFAULT_BUDGET`, or to the minimum that a slower machine needs.
        trials: Maximum number of candidates, baseline included.
        set: Fixed recipe keys, as a mapping or as `KEY=VALUE` strings.
        device: `cuda`, `mps` or `cpu`. Defaults to the first available.
        overwrite: Restart the search instead of resuming it.

    Returns:
        The report of the run.

    Raises:
        UserError: If an argument is invalid, or `budget` is too small.
    """
    # Naming the sampler requests a search, which so short a budget would otherwise skip.
    arguments = locals() | {"budget": budget or DEFAULT_BUDGET, "baseline": EQUAL_TIME, "sampler": "auto"}
    options = RunOptions.from_arguments(arguments, "demo")
    # `run` checks the files that `overwrite` deletes below `output`.
    OutputGuard("demo", [], overwrite=False).check_directory(Path(output), [])
    # Imported after validation, as it loads torch.
    from nnunet_meta.workflows.demo import run_demo

    return run_demo(Path(output).absolute(), options, adapt_budget=not budget)
