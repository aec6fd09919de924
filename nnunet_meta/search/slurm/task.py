"""The callable that one SLURM job runs."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from submitit.helpers import Checkpointable

from nnunet_meta.exceptions import UserError
from nnunet_meta.search.slurm.jobs import JobRegistry, call_slurm
from nnunet_meta.search.workers.supervisor import SearchInterruptedError
from nnunet_meta.utils.interpreter import skip_gc_at_exit
from nnunet_meta.utils.logging import logger


@dataclass
class SlurmTask(Checkpointable):
    """submitit requeues a `Checkpointable` on SIGUSR2. Calling `function` again resumes the search."""

    function: Callable[[], object]
    registry: JobRegistry
    job_name: str
    cancels_pending_peers: bool = False
    """Set if the first job to finish leaves no work for its peers, which would only delay the next stage."""

    def __call__(self) -> None:
        skip_gc_at_exit()
        job_id = os.environ["SLURM_JOB_ID"]
        try:
            self.function()
        except SearchInterruptedError:
            logger.info("The trainings are saved.")
            # In any other state, SLURM itself has cancelled or requeued the job.
            if call_slurm("squeue", "--noheader", f"--jobs={job_id}", "--format=%T").strip() == "RUNNING":
                signal.raise_signal(signal.SIGUSR2)
            sys.exit(1)
        except (UserError, OSError) as error:
            logger.error("%s", error)
            self.registry.record_end(job_id, "FAILED", str(error))
            sys.exit(1)
        self.registry.record_end(job_id, "COMPLETED")
        if self.cancels_pending_peers:
            with suppress(UserError):
                peers = [job for job in self.registry.query_jobs() if job["name"] == self.job_name]
                self.registry.cancel_jobs([job for job in peers if job["state"] == "PENDING"])
