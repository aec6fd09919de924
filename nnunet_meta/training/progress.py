"""nnU-Net's training log, with additional series and throttled plotting."""

import math
import time

from nnunetv2.training.logging.nnunet_logger import LocalLogger

PLOT_INTERVAL_SECONDS = 120


class ProgressLog(LocalLogger):
    """Plotting takes about a second, and nnU-Net 2.8 plots after every epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._next_plot_time = time.monotonic() + PLOT_INTERVAL_SECONDS

    def plot_progress_png(self, output_folder: str) -> None:
        if time.monotonic() >= self._next_plot_time:
            super().plot_progress_png(output_folder)
            self._next_plot_time = time.monotonic() + PLOT_INTERVAL_SECONDS

    def force_plot(self, output_folder: str) -> None:
        self._next_plot_time = -math.inf
        self.plot_progress_png(output_folder)

    def skip_epochs(self, epoch_count: int) -> None:
        """Fill the series for epochs that were trained without a log."""
        for series in self.my_fantastic_logging.values():
            series += [math.nan] * epoch_count
        self.my_fantastic_logging["skipped_steps"] = [0] * epoch_count

    def log(self, key: str, value: float, epoch: int) -> None:
        if key == "ema_fg_dice" and math.isnan(value):
            # The moving average starts after the skipped epochs.
            value = self.get_series("mean_fg_dice")[-1]
        super().log(key, value, epoch)

    def get_series(self, name: str) -> list[float]:
        """A mutable list with one value per epoch, which checkpoints store."""
        return self.my_fantastic_logging.setdefault(name, [])
