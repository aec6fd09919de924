"""Submits a search as a chain of SLURM jobs. Each stage also completes any work left by earlier stages."""

import math
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from nnunet_meta.exceptions import UserError
from nnunet_meta.options import DEFAULT_CORES_PER_GPU, EQUAL_TIME, RunOptions, SlurmOptions
from nnunet_meta.search.config import Stage
from nnunet_meta.search.launcher import launch_search
from nnunet_meta.search.plan import SubmissionPlan
from nnunet_meta.search.request import SearchRequest, build_search_request
from nnunet_meta.search.slurm.jobs import JobRegistry, SubmittedJob, select_active_jobs
from nnunet_meta.search.storage.file import check_locks_are_shared
from nnunet_meta.search.workers.supervisor import supervise_search
from nnunet_meta.utils.database_url import get_password_variables
from nnunet_meta.utils.environment import override_environment
from nnunet_meta.utils.filesystem import JsonDict
from nnunet_meta.utils.logging import logger

try:
    from submitit import SlurmExecutor
    from submitit.core.utils import FailedJobError

    from nnunet_meta.search.slurm.task import SlurmTask
except ImportError:
    raise UserError("--partition requires submitit: pip install 'nnunet-meta[slurm]'") from None

MAX_TRAINING_TIMEOUTS = 10_000
# Preprocessing and reporting restart from scratch after a timeout, so more attempts would not help.
MAX_OTHER_TIMEOUTS = 2

type JobAction = Callable[[SearchRequest], object]


@dataclass(frozen=True)
class _JobGroup:
    """Identical jobs that run one stage."""

    title: str
    action: JobAction
    local_worker_count: int = 1
    outer_fold: int | None = None
    last_stage: Stage | None = None
    job_count: int = 1

    @property
    def is_preparation(self) -> bool:
        return self.action is launch_search

    def run(self, dataset_name: str, options: RunOptions, with_report: bool) -> None:
        """Validate the request again, as the dataset may have changed while the job was queued."""
        options = options if self.is_preparation else options.model_copy(update={"overwrite": False})
        request = build_search_request(
            dataset_name, options, with_report=with_report, check_test_scans=self.is_preparation
        )
        if self.outer_fold is not None:
            request = next(part for part in request.expand_outer_folds() if part.outer_fold == self.outer_fold)
        self.action(replace(request, last_stage=self.last_stage, local_worker_count=self.local_worker_count))


def submit_search(request: SearchRequest, slurm_options: SlurmOptions, finalize: JobAction) -> SubmissionPlan:
    """Submit the jobs, unless this is a dry run. The last job calls `finalize`, which must be picklable."""
    dataset, options, gpu_count = request.dataset, request.options, slurm_options.gpus
    if gpu_count is None:
        gpu_count = 0 if options.device == "cpu" else options.workers or 1
    worker_count, device = options.workers or gpu_count or 1, "cuda" if gpu_count else "cpu"
    if worker_count < gpu_count or options.device not in (None, device):
        raise UserError(f"--gpus {gpu_count} requires --device {device} and at least {gpu_count} --workers.")
    options = options.model_copy(update={"workers": worker_count, "device": device})
    request, max_job_count = replace(request, options=options), gpu_count or worker_count
    groups = [group for part in request.expand_outer_folds() for group in _plan_jobs(part, worker_count, max_job_count)]
    groups.append(_JobGroup("report", finalize))
    plan = SubmissionPlan({group.title: group.job_count for group in groups})
    if options.dry_run:
        logger.info("This would submit: %s.", ", ".join(f"{group.title} ({group.job_count})" for group in groups))
        logger.info("To estimate time and disk space, run --dry-run without --partition on a compute node.")
        return plan
    if not shutil.which("srun"):
        raise UserError("SLURM's srun is not on PATH. Run this on a login node, or drop --partition.")
    if max_job_count > 1 and not options.storage:
        check_locks_are_shared(dataset.results)

    registry = JobRegistry(dataset, options.name)
    with registry.lock():
        if select_active_jobs(registry.query_jobs(options.configuration)):
            raise UserError(
                f"'{options.name}' has jobs in the queue. List them with 'nnunet-meta status', "
                "or cancel them with 'nnunet-meta cancel'."
            )
        with override_environment(**get_password_variables(options.storage)):
            jobs = _submit_jobs(request, groups, registry, _build_job_parameters(slurm_options, bool(gpu_count)))
    for group in groups:
        logger.info("  %-20s %s", group.title, " ".join(job["id"] for job in jobs if job["stage"] == group.title))
    logger.info("Submitted. The job logs are written to %s. You can log out.", registry.directory)
    logger.info("Next: nnunet-meta status -d %s --name %s", dataset.id, options.name)
    return plan


def _plan_jobs(request: SearchRequest, worker_count: int, max_job_count: int) -> Iterator[_JobGroup]:
    outer_fold, workers_per_job = request.outer_fold, math.ceil(worker_count / max_job_count)
    prefix = "" if outer_fold is None else f"outer{outer_fold}-"
    yield _JobGroup(f"{prefix}prepare", launch_search, workers_per_job, outer_fold)
    # If no baseline trains, the confirmation's jobs take all folds, and those of the next stage exit at once.
    training_count = request.options.training_count
    parallelism = {
        Stage.RUNGS: worker_count,
        Stage.CONFIRMATION: max(2, training_count),
        Stage.FOLDS: training_count - 1,
    }
    if request.options.no_search:
        parallelism |= {
            Stage.RUNGS: 0,
            Stage.CONFIRMATION: max(1 + (request.options.baseline == EQUAL_TIME), training_count),
        }
    for stage, count in parallelism.items():
        if count:
            local_count = min(workers_per_job, math.ceil(count / max_job_count))
            yield _JobGroup(prefix + stage, _run_trials, local_count, outer_fold, stage, min(max_job_count, count))


def _run_trials(request: SearchRequest) -> None:
    supervise_search(launch_search(request))


def _build_job_parameters(options: SlurmOptions, has_gpu: bool) -> JsonDict:
    assert options.time_limit
    core_count = options.cores or (DEFAULT_CORES_PER_GPU if has_gpu else 1)
    return {
        "partition": options.partition,
        "time": math.ceil(options.time_limit / 60),
        "cpus_per_task": core_count,
        "ntasks_per_node": 1,
        "gres": "gpu:1" if has_gpu else None,
        "stderr_to_stdout": True,
        # Some releases of srun do not inherit it from sbatch.
        "srun_args": [f"--cpus-per-task={core_count}"],
        "additional_parameters": {"requeue": True, "kill_on_invalid_dep": "yes", **options.sbatch},
    }


def _submit_jobs(
    request: SearchRequest, groups: list[_JobGroup], registry: JobRegistry, parameters: JsonDict
) -> list[SubmittedJob]:
    """Submit all jobs or none. A job requires every preparation to succeed, and the previous group to end."""
    options, token = request.options, uuid.uuid4().hex[:6]
    configuration = options.configuration
    unrelated_jobs = [job for job in registry.read_jobs() if job not in registry.read_jobs(configuration)]
    dependencies: dict[str, list[str]] = {"afterok": [], "afterany": []}
    jobs: list[SubmittedJob] = []
    try:
        for group in groups:
            name, job_ids = f"{options.name}-{group.title}-{token}", []
            dependency = ",".join(":".join([kind, *ids]) for kind, ids in dependencies.items() if ids)
            max_timeouts = MAX_TRAINING_TIMEOUTS if group.last_stage else MAX_OTHER_TIMEOUTS
            executor = SlurmExecutor(registry.directory, max_timeouts)
            executor.update_parameters(job_name=name, dependency=dependency or None, **parameters)
            function = partial(group.run, request.dataset.name, options, request.with_report)
            task = SlurmTask(function, registry, name, cancels_pending_peers=group.last_stage is Stage.RUNGS)
            for _ in range(group.job_count):
                job_ids.append(executor.submit(task).job_id)
                jobs.append(SubmittedJob(id=job_ids[-1], name=name, stage=group.title, configuration=configuration))
                registry.write_jobs(unrelated_jobs + jobs)
            dependencies["afterok"] += job_ids if group.is_preparation else []
            dependencies["afterany"] = [] if group.is_preparation else job_ids
    except BaseException as error:
        registry.cancel_jobs(jobs)
        if isinstance(error, FailedJobError):
            fix = "Check --partition, --time-limit, --gpus, --cores and --sbatch."
            raise UserError(f"SLURM refused a job: {str(error).strip()}\n{fix}") from None
        raise
    return jobs
