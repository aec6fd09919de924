import subprocess

import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.cancel import cancel
from nnunet_meta.commands.run import run
from nnunet_meta.commands.search import search
from nnunet_meta.commands.status import format_status, status
from nnunet_meta.nnunet_compat import find_checkpoint
from tests.helpers.paths import REPOSITORY
from tests.helpers.servers import find_program, get_slurm_skip_reason, run_postgres, run_slurm, wait_until
from tests.helpers.support import TRAINER, run_command
from tests.helpers.workers import SHALLOW_RECIPE

pytestmark = pytest.mark.skipif(bool(get_slurm_skip_reason()), reason=str(get_slurm_skip_reason()))

OPTIONS = {"partition": "usual", "time_limit": "1h", "trials": 2, "set": SHALLOW_RECIPE}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with run_slurm():
        yield


def query_job(job_id, field):
    return run_command("squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format={field}").strip()


def test_jobs_are_listed_and_cancelled_and_invalid_request_submits_nothing(dataset):
    with pytest.raises(UserError, match=r"SLURM refused a job: .*partition"):
        search(1, **OPTIONS | {"partition": "absent"})
    with pytest.raises(UserError, match="Unknown sampler"):
        search(1, **OPTIONS, sampler="best")
    options = OPTIONS | {"workers": 3, "gpus": 2, "cores": 1, "sbatch": ["hold"]}
    assert search(1, **options) is None
    with pytest.raises(UserError, match="has jobs in the queue"):
        search(1, **options)

    jobs = status(1)["jobs"]
    assert [job["stage"] for job in jobs] == ["prepare", "rungs", "rungs", "confirmation", "confirmation", "report"]
    assert format_status(status(1)).count("pending") == 6
    assert [query_job(jobs[1]["id"], field) for field in ("tres-per-node", "timelimit")] == ["gres:gpu:1", "1:00:00"]
    assert cancel(1) == [job["id"] for job in jobs]
    assert {query_job(job["id"], "state") for job in jobs} == {"CANCELLED"}
    assert cancel(1) == []


def test_run_survives_time_limit_and_preemption(dataset, tmp_path, monkeypatch):
    if not find_program("postgres"):
        pytest.skip("PostgreSQL is not installed")
    # It imports submitit, which only this test needs.
    from tests.helpers.slurm_task import ForkingSlurmTask

    monkeypatch.setattr("nnunet_meta.search.slurm.submission.SlurmTask", ForkingSlurmTask)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.setenv("PGPASSWORD", "")

    def wait_for_training_job(stage, **key):
        def is_training():
            result = status(1)
            assert "FAILED" not in {job["state"] for job in result["jobs"]}, format_status(result)
            running = [trial for trial in result["trials"] if trial["state"] == "RUNNING" and trial["recipe"]]
            return any(key.items() <= trial.items() for trial in running)

        # Each poll opens a connection, and takes CPU time from the jobs.
        wait_until(is_training, interval_seconds=1)
        return next(job["id"] for job in status(1)["jobs"] if job["stage"] == stage)

    def release_requeued_job(job_id):
        """SLURM would hold it for two minutes. It fails a job that starts within the second of its requeue."""
        wait_until(lambda: query_job(job_id, "state") == "PENDING", 100)
        run_command("scontrol", "update", f"JobId={job_id}", "StartTime=now+2")

    with run_postgres() as server:
        recipe = {**SHALLOW_RECIPE, "epochs": 3, "iterations_per_epoch": 40}
        run(1, **OPTIONS | {"set": recipe}, gpus=0, folds=[1], storage=server.url)
        # SLURM sends this signal before a time limit.
        run_command("scancel", "--signal=USR2", rungs_job := wait_for_training_job("rungs", rung=0))
        release_requeued_job(rungs_job)
        confirmation_job = wait_for_training_job("confirmation", fold=0)
        subprocess.run(["srun", "--partition=urgent", "--cpus-per-task=2", "true"], check=True, timeout=100)
        release_requeued_job(confirmation_job)
        wait_until(lambda: not run_command("squeue", "--noheader"), interval_seconds=1)
        result = status(1)

    assert [(job["stage"], job["state"]) for job in result["jobs"]] == [
        (stage, "COMPLETED") for stage in ("prepare", "rungs", "confirmation", "folds", "report")
    ]
    assert {trial["failure"] for trial in result["trials"] if trial["state"] != "COMPLETE"} == {"interrupted"}
    for job in result["jobs"][1:3]:
        assert "The trainings are saved" in run_command("cat", job["log"])
    assert find_checkpoint(dataset.get_model_directory(TRAINER, "MetaPlans", "2d") / "fold_1")
    assert "Verdict" in (dataset.get_search_directory("MetaPlans", "2d") / "report.html").read_text()
    secret = server.password.rpartition("/")[2].encode()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and secret in path.read_bytes()]
