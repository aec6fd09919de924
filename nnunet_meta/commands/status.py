"""`nnunet-meta status`."""

from collections import Counter
from typing import NotRequired, TypedDict

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.data.model_directory import SearchName
from nnunet_meta.options import DEFAULT_PLANS_NAME
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.search import ranking
from nnunet_meta.search.config import Stage
from nnunet_meta.search.slurm.jobs import JobRegistry, JobStatus, select_active_jobs
from nnunet_meta.search.state import find_search, list_search_directories
from nnunet_meta.search.trial_log import BASELINE, TrialRecord, format_failure
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.filesystem import JsonDict

__all__ = ["status"]

MAX_LISTED_FAILURES = 10


class TrialStatus(TypedDict):
    number: int
    state: str
    """The name of Optuna's `TrialState`."""
    candidate: int
    rung: int | None
    fold: int | None
    repeat: int
    """The index of a final training's seed."""
    is_baseline: bool
    value: float | None
    params: JsonDict
    failure: str | None
    dice: float | None
    recipe: JsonDict | None
    seconds: float | None
    setup_seconds: float | None
    worker: str


class SearchStatus(TypedDict):
    """The optional keys are absent if `stage` is `submitted` or `nested`."""

    dataset: str
    name: str
    jobs: list[JobStatus]
    outer_folds: list[SearchStatus]
    stage: str
    """`submitted`, `rungs`, `confirmation`, `folds`, `finished` or `nested`."""
    trials: list[TrialStatus]
    configuration: NotRequired[str]
    is_running: NotRequired[bool]
    spent_seconds: NotRequired[float]
    budget_seconds: NotRequired[float | None]
    best: NotRequired[TrialStatus | None]


def status(
    dataset: int | str, name: str = DEFAULT_PLANS_NAME, configuration: str | None = None, storage: str | None = None
) -> SearchStatus:
    """Return the progress of a queued, running, stopped or finished search.

    Args:
        dataset: The dataset's ID or name.
        name: The search's name.
        configuration: The nnU-Net configuration. Required only if several searches have this name.
        storage: A PostgreSQL URL that overrides the stored one.

    Returns:
        The stage, trials, best trial and SLURM jobs. A nested run has no trials of its own: `outer_folds` holds the
        status of each of its searches.

    Raises:
        UserError: If no search or several searches match, or the storage cannot be read.
    """
    source = Dataset.find(dataset)
    jobs = JobRegistry(source, name).query_jobs(configuration)
    outer_folds = [
        status(dataset, *SearchName.parse(directory.name), storage)
        for directory in list_search_directories(source, f"{name}-outer[0-9]*", configuration)
    ]
    stage = "nested" if outer_folds else "submitted"
    result = SearchStatus(dataset=source.name, name=name, jobs=jobs, outer_folds=outer_folds, stage=stage, trials=[])
    if (outer_folds or jobs) and not list_search_directories(source, name, configuration):
        return result
    search = find_search(source, name, configuration, storage)
    winner, records = search.winner, search.trial_log.read_records()
    best = search.get_incumbent(records) if winner is None else ranking.get_confirmation_trials(records)[winner]
    # Without a search, fold 0 is one of the folds and confirms nothing.
    is_training = search.config.fixed_recipe and winner is None
    return {
        **result,
        "stage": (Stage.FOLDS if is_training else search.get_stage(records)).value,
        "trials": list(map(_build_trial_status, records)),
        "configuration": search.config.configuration,
        "is_running": bool(search.trial_log.find_live_supervisors(records)),
        "spent_seconds": search.elapsed_seconds,
        "budget_seconds": search.config.schedule.budget,
        "best": None if best is None else _build_trial_status(best),
    }


def _build_trial_status(record: TrialRecord) -> TrialStatus:
    return TrialStatus(
        number=record.number,
        state=record.state.name,
        candidate=record.key.candidate,
        rung=record.key.rung,
        fold=record.key.fold,
        repeat=record.key.repeat,
        is_baseline=record.key.candidate == BASELINE,
        value=record.value,
        params=record.params,
        failure=record.failure and str(record.failure),
        dice=record.dice,
        recipe=record.recipe,
        seconds=record.seconds,
        setup_seconds=record.setup_seconds,
        worker=record.worker,
    )


def format_status(result: SearchStatus) -> str:
    lines = []
    if result["stage"] == "submitted":
        lines.append(f"{result['name']} ({result['dataset']}) was submitted, and its search has not started")
    elif result["stage"] != "nested":
        lines += _format_search(result)
    lines += map(format_status, result["outer_folds"])
    for job in result["jobs"]:
        lines.append(f"Job {job['id']}  {job['stage']:<13} {job['state'].lower():<10} {job['reason']}".rstrip())
        if job["state"] == "FAILED":
            lines.append(f"  See {job['log']}")
    return "\n".join(lines)


def _format_search(result: SearchStatus) -> list[str]:
    trials, budget = result["trials"], result["budget_seconds"]
    idle = "waiting for its jobs" if select_active_jobs(result["jobs"]) else "stopped; the same command resumes it"
    activity = "running" if result["is_running"] else idle
    stage = "finished" if result["stage"] == "finished" else f"in its {result['stage']} ({activity})"
    state_counts = Counter(trial["state"].lower() for trial in trials)
    lines = [
        f"{result['name']} ({result['dataset']}, {result['configuration']}) is {stage}",
        f"Time: {format_duration(result['spent_seconds'])}{f' of {format_duration(budget)}' if budget else ''}",
        f"Trials: {', '.join(f'{count} {state}' for state, count in state_counts.items()) or 'none yet'}",
    ]
    if best := result["best"]:
        candidate = "the baseline" if best["is_baseline"] else f"candidate {best['candidate']}"
        cases = f"rung {best['rung']}" if best["fold"] is None else "fold 0's validation cases"
        lines.append(f"Best: {candidate}, Dice {100 * (best['dice'] or 0):.1f} on {cases}")
        lines.append(f"  {Recipe.model_validate(best['recipe'])}")
    failed = [trial for trial in trials if trial["state"] == "FAIL"]
    if len(failed) > MAX_LISTED_FAILURES:
        lines.append(f"The last {MAX_LISTED_FAILURES} failures (--json has all):")
    for trial in failed[-MAX_LISTED_FAILURES:]:
        lines.append(f"Trial {trial['number']} failed: {format_failure(trial['failure'])}")
    return lines
