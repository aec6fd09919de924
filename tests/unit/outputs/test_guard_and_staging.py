import pytest

from nnunet_meta import UserError
from nnunet_meta.outputs.guard import OutputGuard
from nnunet_meta.outputs.manifest import MANIFEST_PATTERN, record_outputs
from nnunet_meta.outputs.staging import create_scratch_directory, stage_directory, stage_file


def test_truncated_manifest_line_does_not_hide_later_entries(tmp_path):
    (tmp_path / MANIFEST_PATTERN.replace("*", "0")).write_text('{"name": "a.png", "dig')
    (path := tmp_path / "b.png").write_text("image")
    guard = OutputGuard("lesions", [], overwrite=True)
    with pytest.raises(UserError, match="did not write"):
        guard.check_file(path)
    record_outputs("lesions", tmp_path, tmp_path, paths=[path])
    guard.check_file(path)


def test_staging_removes_an_abandoned_directory_and_fails_its_writer(tmp_path):
    def stage_concurrently():
        with stage_directory(tmp_path / "out", []) as staged:
            (staged / "scan").touch()
            with create_scratch_directory(tmp_path / "out"):
                assert not list(tmp_path.rglob("scan"))

    with pytest.raises(FileNotFoundError):
        stage_concurrently()
    assert not list(tmp_path.iterdir())


def test_stage_file_with_keep_name_replaces_only_if_written(tmp_path):
    (path := tmp_path / "checkpoint").write_text("old")
    with stage_file(path, keep_name=True) as staged:
        assert staged.name == path.name
    assert path.read_text() == "old"
    with stage_file(path, durable=True, keep_name=True) as staged:
        staged.write_text("new")
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]
