import pytest

from nnunet_meta.search.budget.profiler import StepProfiler


@pytest.fixture(autouse=True)
def constant_step_time(monkeypatch):
    """Skip the profiling steps of in-process searches. With `epochs` set, the trials do not depend on step times."""

    def profile_step(profiler, configuration):
        profiler.timings.append((configuration, 0.1))
        return 0.1

    monkeypatch.setattr(StepProfiler, "_profile_step", profile_step)
