"""Tracks the SLURM jobs of a search. Not every cluster has `sacct`, so each job records its own final state."""

import subprocess
from collections.abc import Sequence
from typing import TypedDict

from filelock import FileLock

from nnunet_meta.data.dataset import Dataset, check_name
from nnunet_meta.exceptions import UserError
from nnunet_meta.utils.filesystem import check_format_version, read_json, write_json

JOBS_FORMAT = 1
ENDED = "ENDED"
"""The state of a job that SLURM no longer lists, and that recorded no final state."""
FINAL_STATES = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", ENDED, "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
FINAL_STATES |= {"PREEMPTED", "TIMEOUT"}


class SubmittedJob(TypedDict):
    id: str
    name: str
    stage: str
    configuration: str | None


class JobStatus(SubmittedJob):
    state: str
    reason: str
    log: str


def call_slurm(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not on PATH. Run this on a login node of the SLURM cluster.") from None
    except subprocess.CalledProcessError as error:
        raise UserError(f"{command[0]} failed: {error.stderr.strip()}") from None


class JobRegistry:
    """Stored outside the search directory, which exists only after the first job has run."""

    def __init__(self, dataset: Dataset, name: str) -> None:
        self.directory = dataset.results / "nnunet_meta_jobs" / check_name(name)
        self._file = self.directory / "jobs.json"

    def lock(self) -> FileLock:
        return FileLock(self.directory / "jobs.lock")

    def read_jobs(self, configuration: str | None = None) -> list[SubmittedJob]:
        """Read the jobs, except those that name another configuration than `configuration`."""
        if not self._file.is_file():
            return []
        content = read_json(self._file)
        check_format_version(content.get("format"), JOBS_FORMAT, self._file)
        return [job for job in content["jobs"] if not configuration or job["configuration"] in (None, configuration)]

    def write_jobs(self, jobs: list[SubmittedJob]) -> None:
        write_json(self._file, {"format": JOBS_FORMAT, "jobs": jobs})

    def record_end(self, job_id: str, state: str, reason: str = "") -> None:
        write_json(self.directory / f"{job_id}_end.json", {"state": state, "reason": reason})

    def query_jobs(self, configuration: str | None = None) -> list[JobStatus]:
        jobs = self.read_jobs(configuration)
        end_files = {job["id"]: self.directory / f"{job['id']}_end.json" for job in jobs}
        ends = {job_id: read_json(path) for job_id, path in end_files.items() if path.is_file()}
        states = _query_queue({job["name"] for job in jobs if job["id"] not in ends})
        states |= {job_id: (end["state"], end["reason"]) for job_id, end in ends.items()}
        statuses: list[JobStatus] = []
        for job in jobs:
            state, reason = states.get(job["id"], (ENDED, ""))
            log_file = self.directory / f"{job['id']}_0_log.out"
            statuses.append({**job, "state": state, "reason": reason, "log": str(log_file)})
        return statuses

    def cancel_jobs(self, jobs: Sequence[SubmittedJob]) -> None:
        # In reverse order, as cancelling a job would start its dependents.
        if job_ids := [job["id"] for job in reversed(jobs)]:
            call_slurm("scancel", *job_ids)
        for job_id in job_ids:
            self.record_end(job_id, "CANCELLED")


def select_active_jobs(jobs: list[JobStatus]) -> list[JobStatus]:
    return [job for job in jobs if job["state"] not in FINAL_STATES]


def _query_queue(names: set[str]) -> dict[str, tuple[str, str]]:
    """Return each job's state and reason. The query is by name, as SLURM rejects or reuses a purged job's ID."""
    if not names:
        return {}
    output = call_slurm("squeue", "--noheader", "--states=all", f"--name={','.join(names)}", "--format=%i|%T|%r")
    rows = (line.split("|", 2) for line in output.splitlines())
    return {job_id: (state, "" if reason == "None" else reason) for job_id, state, reason in rows}
