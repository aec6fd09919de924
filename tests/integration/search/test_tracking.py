"""W&B and TensorBoard, offline."""

import pytest
import wandb
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from nnunet_meta import UserError
from nnunet_meta.search.tensorboard_log import TensorBoardLog
from nnunet_meta.training.wandb_run import check_wandb
from tests.helpers.support import open_search
from tests.helpers.workers import SHALLOW_RECIPE, complete_search


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    variables = {"nnUNet_wandb_enabled": "1", "nnUNet_wandb_mode": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    yield
    wandb.teardown()


def test_wandb_logs_final_trainings_and_tensorboard_logs_trials(dataset, offline_wandb, monkeypatch, tmp_path):
    init, runs = wandb.init, []
    monkeypatch.setattr(wandb, "init", lambda **options: runs.append(init(**options)) or runs[-1])
    complete_search(session := open_search(trials=3, set=SHALLOW_RECIPE))
    records = [record for record in session.search.trial_log.read_records() if record.is_complete]

    run_files = list(dataset.results.rglob("fold_0/wandb/offline-run-*/*.wandb"))
    assert len({run.id for run in runs}) == len(run_files) == sum(record.key.fold == 0 for record in records) == 2
    assert len(records) > 2
    assert wandb.run is None
    for path in run_files:
        assert all(key in path.read_bytes() for key in (b"train_losses", b"final_val/foreground_dice", b"recipe"))

    # The second command resumes the search.
    for logged_records in (records[:2], records):
        TensorBoardLog(tmp_path / "events").log_trials(logged_records)
    events = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / "events")).Reload()
    for record in records:
        candidate, rung, fold, _ = record.key
        run = f"candidate-{candidate}" if candidate else "baseline"
        tag, step = ("rung/dice", rung) if fold is None else ("fold/dice", fold)
        points = [event.tensor_proto.float_val[0] for event in events.Tensors(run, tag) if event.step == step]
        assert points == [pytest.approx(record.dice)]
        content = events.SummaryMetadata(run, "_hparams_/session_start_info").plugin_data.content
        assert set(parse_session_start_info_plugin_data(content).hparams) == set(record.values)


def test_check_wandb_rejects_invalid_value_and_missing_login(monkeypatch):
    monkeypatch.setattr(wandb, "login", lambda **_: False)
    monkeypatch.delenv("nnUNet_wandb_mode", raising=False)
    for value, message in {"yes": "must be 0 or 1", "1": "wandb login"}.items():
        monkeypatch.setenv("nnUNet_wandb_enabled", value)
        with pytest.raises(UserError, match=message):
            check_wandb()
