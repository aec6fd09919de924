"""Logs a search's scored trials for TensorBoard, with a run for each candidate."""

import time
from collections.abc import Iterable
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from nnunet_meta.outputs.staging import stage_file
from nnunet_meta.recipe.schema import format_value
from nnunet_meta.search.trial_log import BASELINE, TrialRecord


class TensorBoardLog:
    """Each trial has its own event file, so a command that resumes or joins the search adds only the missing ones."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._logged_trials: set[int] = set()

    def log_trials(self, records: Iterable[TrialRecord]) -> None:
        for record in records:
            if record.dice is not None and record.number not in self._logged_trials:
                self._logged_trials.add(record.number)
                run = "baseline" if record.key.candidate == BASELINE else f"candidate-{record.key.candidate}"
                run += f"-seed{record.key.repeat + 1}" if record.key.repeat else ""
                if not (path := self.directory / run / f"events.out.tfevents.{record.number:06}").exists():
                    _write_events(path, record)


def _write_events(path: Path, record: TrialRecord) -> None:
    key = record.key
    prefix, step = ("rung", key.rung) if key.fold is None else ("fold", key.fold)
    scalars = {"dice": record.dice, "seconds": record.seconds, "parameters": record.parameter_count}
    values = [
        Summary.Value(tag=f"{prefix}/{tag}", simple_value=value) for tag, value in scalars.items() if value is not None
    ]
    settings = {
        name: value if isinstance(value, int | float) else format_value(value) for name, value in record.values.items()
    }
    summaries = hparams_pb(settings, trial_id=path.parent.name), Summary(value=values)
    # Without a version, TensorBoard drops the points of folds that end out of order.
    events = [Event(file_version="brain.Event:2")]
    events += [Event(wall_time=time.time(), step=step, summary=summary) for summary in summaries]
    with stage_file(path) as staged, staged.open("wb") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
