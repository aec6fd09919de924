import shutil

import optuna
import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.report import report
from nnunet_meta.commands.status import status
from nnunet_meta.data.dataset import DIRECTORY_VARIABLES
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.storage.base import TrialRow
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.utils.environment import override_environment
from tests.helpers.servers import find_program, run_postgres
from tests.helpers.support import open_search
from tests.helpers.workers import POPULATION_OPTIONS, SHALLOW_RECIPE, complete_search, shorten_population_search


@pytest.fixture(scope="module")
def server():
    if not find_program("postgres"):
        pytest.skip("PostgreSQL is not installed")
    with override_environment(PGPASSWORD=""), run_postgres() as server:
        yield server


def test_machine_that_shares_only_database_runs_rungs(dataset, prepare_dataset, server, tmp_path, capfd):
    options = {"storage": server.url, "trials": 3, "set": SHALLOW_RECIPE}
    primary = open_search(**options)
    remote_root = shutil.copytree(prepare_dataset("2d"), tmp_path / "remote")
    with override_environment(**{variable: remote_root / variable for variable in DIRECTORY_VARIABLES}):
        with pytest.raises(UserError, match="another --seed") as error:
            open_search(**options, seed=1)
        complete_search(open_search(**options), "remote")
        assert not list(dataset.results.glob("*__MetaPlans__2d"))
    complete_search(primary, "primary")

    result, url = status(1), primary.search.config.storage
    assert result["stage"] == "finished"
    assert [(trial["worker"], trial["fold"]) for trial in result["trials"]] == [("remote", None)] * 3 + [
        ("primary", 0)
    ] * 2
    with override_environment(PGPASSWORD=server.password):
        study_name = f"{dataset.name}/MetaPlans__2d"
        trials = optuna.load_study(
            study_name=study_name, storage=url.replace("postgresql", "postgresql+psycopg")
        ).trials
    assert [trial.value for trial in trials] == [trial["value"] for trial in result["trials"]]
    expected_rows = [TrialRow(trial.number, trial.state, trial.value, trial.user_attrs) for trial in trials]
    assert SearchState(dataset, primary.search.directory).store.read_changed_trials() == expected_rows

    report(1, pictures=False)
    secret = server.password.rpartition("/")[2]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
    assert secret not in f"{capfd.readouterr()}{result}{error.value}"

    shutil.rmtree(primary.search.directory)
    with pytest.raises(UserError, match="is taken"):
        open_search(**options)
    assert open_search(**options, overwrite=True).search.trial_log.read_records() == []


def test_population_passes_weights_between_machines(dataset, prepare_dataset, server, tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_meta.search.storage.postgresql.STATE_CHUNK_BYTES", 10_000)
    options, first_epochs = POPULATION_OPTIONS | {"name": "Population", "storage": server.url}, []
    monkeypatch.setattr(RecipeTrainer, "print_plans", lambda trainer: first_epochs.append(trainer.current_epoch))
    remote_root = shutil.copytree(prepare_dataset("2d"), tmp_path / "remote")
    with shorten_population_search():
        primary = open_search(**options)
        with override_environment(**{variable: remote_root / variable for variable in DIRECTORY_VARIABLES}):
            complete_search(open_search(**options), "remote")
        complete_search(primary, "primary")

    assert [trial["fold"] for trial in status(1, "Population")["trials"] if trial["worker"] == "primary"] == [0]
    assert first_epochs == [primary.search.config.population.rounds[-1].end_epoch]
    assert primary.search.database._query("SELECT stem FROM nnunet_meta_states") == []


def test_wrong_password_or_storage_raises_user_error(dataset, server):
    with pytest.raises(UserError, match="password authentication failed") as error:
        open_search(name="Wrong", storage=server.url.replace(server.password, "s3cret"))
    assert "s3cret" not in str(error.value)
    open_search(name="InDirectory")
    with pytest.raises(UserError, match="does not hold the search"):
        open_search(name="InDirectory", storage=server.url)
