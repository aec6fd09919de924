"""`nnunet-meta cancel`."""

from nnunet_meta.data.dataset import Dataset
from nnunet_meta.exceptions import UserError
from nnunet_meta.options import DEFAULT_PLANS_NAME
from nnunet_meta.search.slurm.jobs import JobRegistry, select_active_jobs
from nnunet_meta.utils.logging import logger

__all__ = ["cancel"]


def cancel(dataset: int | str, name: str = DEFAULT_PLANS_NAME, configuration: str | None = None) -> list[str]:
    """Cancel the SLURM jobs of a search. Trainings save a checkpoint first, and nothing is deleted.

    Args:
        dataset: The dataset's ID or name.
        name: The search's name.
        configuration: If given, jobs that were submitted for another nnU-Net configuration keep running.

    Returns:
        The IDs of the cancelled jobs.

    Raises:
        UserError: If no job was submitted under this name, or a SLURM command fails.
    """
    source = Dataset.find(dataset)
    registry = JobRegistry(source, name)
    if not registry.read_jobs(configuration):
        raise UserError(f"{source.name} has no SLURM jobs named '{name}'. Check --name and -c.")
    with registry.lock():
        registry.cancel_jobs(jobs := select_active_jobs(registry.query_jobs(configuration)))
    job_ids = [job["id"] for job in jobs]
    logger.info(f"Cancelled {' '.join(job_ids)}. Submit the same command to resume." if jobs else "All jobs had ended.")
    return job_ids
