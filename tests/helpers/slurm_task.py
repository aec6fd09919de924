from nnunet_meta.search.slurm.task import SlurmTask
from tests.helpers.forked import fork_workers
from tests.helpers.forkserver import shorten_fixed_costs


class ForkingSlurmTask(SlurmTask):
    """Its workers are forks, so that each job imports torch only once."""

    def __call__(self):
        shorten_fixed_costs()
        fork_workers()
        super().__call__()
