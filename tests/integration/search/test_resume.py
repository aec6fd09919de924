import pytest

from nnunet_meta import UserError
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.support import open_search


def test_resume_rejects_different_space_dataset_or_recipe_format(dataset, tmp_path, monkeypatch):
    open_search()
    (space := tmp_path / "space.toml").write_text("lr = [0.01, 0.02]")
    with pytest.raises(UserError, match="another --space"):
        open_search(space=space)
    with monkeypatch.context() as patch:
        patch.setattr("nnunet_meta.search.resume.RECIPE_FORMAT", 2)
        with pytest.raises(UserError, match="another recipe format"):
            open_search()
    fingerprint = read_json(path := dataset.preprocessed / "dataset_fingerprint.json")
    fingerprint["spacings"][3][-1] *= 2
    write_json(path, fingerprint)
    with pytest.raises(UserError, match="another dataset"):
        open_search()
