"""Progress messages for a terminal or a job's log."""

import time

from optuna.trial import TrialState

from nnunet_meta.recipe.schema import format_settings
from nnunet_meta.search.state import SearchState
from nnunet_meta.search.trial_log import BASELINE, TrialKey, TrialRecord, format_failure
from nnunet_meta.utils.duration import format_duration
from nnunet_meta.utils.logging import logger

MIN_LOG_INTERVAL_SECONDS = 30
LOG_LINES_PER_BUDGET = 100


def format_trial(key: TrialKey) -> str:
    candidate = "baseline" if key.candidate == BASELINE else f"candidate {key.candidate}"
    candidate += f", seed {key.repeat + 1}" if key.repeat else ""
    return f"{candidate}, rung {key.rung}" if key.fold is None else f"{candidate}, fold {key.fold}"


class ProgressLogger:
    """Logs each trial when it ends, and the running trials periodically."""

    def __init__(self, search: SearchState) -> None:
        self._budget = search.config.schedule.budget
        self._logged_trials = {record.number for record in search.trial_log.read_records() if not record.is_running}
        self._start_times: dict[int, float] = {}
        self._last_log_time = time.monotonic()

    def log_progress(self, records: list[TrialRecord], elapsed_seconds: float) -> None:
        running = []
        for record in records:
            start_time = self._start_times.setdefault(record.number, elapsed_seconds)
            if record.is_running and record.modeled_seconds is not None:
                remaining = record.modeled_seconds - (elapsed_seconds - start_time)
                running.append(format_trial(record.key) + _format_estimate(remaining))
            elif not record.is_running and record.number not in self._logged_trials:
                self._logged_trials.add(record.number)
                if record.state is not TrialState.PRUNED:
                    self._log(elapsed_seconds, _format_outcome(record))
        interval = max(MIN_LOG_INTERVAL_SECONDS, (self._budget or 0) / LOG_LINES_PER_BUDGET)
        if running and time.monotonic() - self._last_log_time > interval:
            self._log(elapsed_seconds, f"training {'; '.join(running)}")

    def _log(self, elapsed_seconds: float, message: str) -> None:
        budget = f" of {format_duration(self._budget)}" if self._budget else ""
        logger.info("[%s%s] %s", format_duration(elapsed_seconds), budget, message)
        self._last_log_time = time.monotonic()


def _format_estimate(remaining_seconds: float) -> str:
    # A final training lengthens its epochs to use the budget, so it may outlast its estimate by hours.
    return f" (about {format_duration(remaining_seconds)} left)" if remaining_seconds > 0 else ""


def _format_outcome(record: TrialRecord) -> str:
    outcome = f"failed ({format_failure(record.failure)})" if record.dice is None else f"Dice {100 * record.dice:.1f}"
    values = format_settings(record.values) if record.key.rung == 0 or record.patient_dice else ""
    return f"{format_trial(record.key)}: {outcome}  {values}".rstrip()
