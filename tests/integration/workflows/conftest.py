import pytest


@pytest.fixture
def without_html_page(monkeypatch):
    """Skips the plots of a run's HTML report, which take seconds, for a test that does not read it."""
    monkeypatch.setattr("nnunet_meta.workflows.run.write_page", lambda search, report, path, **_: path)
