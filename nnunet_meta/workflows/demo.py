"""`demo`: a run on synthetic phantoms, in nnU-Net directories of its own."""

import shlex
from pathlib import Path

from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.dataset import DIRECTORY_VARIABLES, RAW_VARIABLE, Dataset
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.holdout.result import RunReport
from nnunet_meta.options import RunOptions
from nnunet_meta.search.budget.allocation import InsufficientBudgetError
from nnunet_meta.search.resume import find_resumed_config
from nnunet_meta.utils.duration import parse_duration
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.logging import logger
from nnunet_meta.workflows.run import start_run

DEMO_DATASET_ID = 999


def run_demo(output_directory: Path, options: RunOptions, *, adapt_budget: bool) -> RunReport:
    directories = {variable: output_directory / variable for variable in DIRECTORY_VARIABLES}
    with override_environment(**directories):
        source = generate_phantoms()
        if not (directories[RAW_VARIABLE] / f"Dataset{DEMO_DATASET_ID}_{source.name}").is_dir():
            logger.info("Generating %d phantoms in %s", len(source.loaders), directories[RAW_VARIABLE])
            write_dataset(source, DEMO_DATASET_ID)
        report = _run_with_sufficient_budget(options) if adapt_budget else start_run(DEMO_DATASET_ID, options)
    assert isinstance(report, RunReport)
    logger.info("That command needs the demo's directories, so first run:")
    logger.info("  export %s", " ".join(f"{name}={shlex.quote(str(path))}" for name, path in directories.items()))
    return report


def _run_with_sufficient_budget(options: RunOptions) -> object:
    """Raise the budget to the minimum that this machine needs. A resumed demo keeps its stored budget."""
    stored_config = find_resumed_config(Dataset.find(DEMO_DATASET_ID), options)
    budget = stored_config.schedule.budget if stored_config else options.budget
    while True:
        try:
            return start_run(DEMO_DATASET_ID, options.model_copy(update={"budget": budget}))
        except InsufficientBudgetError as error:
            budget = parse_duration(error.suggested_budget)
            logger.info("This machine needs longer, so the demo takes up to %s", error.suggested_budget)
