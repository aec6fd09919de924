"""Artifacts that release 0.1.0 stored with nnU-Net 2.8.1, on synthetic phantoms, still load and give the same outputs.

The archive holds nnU-Net's three directories with the searches `Done`, `Rungs` (stopped within a trial) and `Final`
(stopped within a final training), a fusion and a survival model, and the outputs that 0.1.0 gave with each.
"""

import tarfile

import pytest

from nnunet_meta.commands import fuse, survival
from nnunet_meta.commands.predict import predict
from nnunet_meta.commands.report import report
from nnunet_meta.commands.status import status
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.nnunet_compat import find_checkpoint
from nnunet_meta.training.step import TrainingStepMixin
from tests.helpers.nnunet_commands import read_image_signatures, run_nnunet_predict
from tests.helpers.paths import REPOSITORY
from tests.helpers.support import TINY_RECIPE, TRAINER, hash_directory, run_search_in_process


@pytest.fixture(autouse=True)
def release_directory(nnunet_root):
    with tarfile.open(REPOSITORY / "tests" / "fixtures" / "format_v1" / "release_0.1.0.tar.xz") as archive:
        archive.extractall(nnunet_root)
    return nnunet_root


@pytest.mark.parametrize("name", ["Rungs", "Final"])
def test_interrupted_search_resumes_on_its_preprocessed_data(name, monkeypatch):
    dataset, positions = Dataset.find(1), []
    preprocessed, train_step = hash_directory(dataset.preprocessed), TrainingStepMixin.train_step

    def record_position(trainer, batch):
        positions.append((trainer.current_epoch, trainer.step_index + 1))
        return train_step(trainer, batch)

    monkeypatch.setattr(TrainingStepMixin, "train_step", record_position)
    finished_before = [trial for trial in status(1, name)["trials"] if trial["state"] == "COMPLETE"]
    result = run_search_in_process(name=name, set=TINY_RECIPE | {"max_filters": 8}, seed=0)

    assert result["stage"] == "finished"
    assert result["trials"][: len(finished_before)] == finished_before
    # The epoch and the step in it, where a fresh start would have (0, 1).
    assert positions[0] == {"Rungs": (1, 1), "Final": (1, 2)}[name]
    assert find_checkpoint(dataset.get_model_directory(TRAINER, name, "2d") / "fold_0")
    assert not list(dataset.results.glob(f"**/*__{name}__2d/fold_0/checkpoint_latest*"))
    assert preprocessed.items() <= hash_directory(dataset.preprocessed).items()


def test_pth_model_predicts_same_masks_with_both_commands(release_directory):
    dataset, expected = Dataset.find(1), read_image_signatures(release_directory / "predictions")
    predict(dataset.raw / "imagesTs", release_directory / "new", dataset=1, plans="Done", trainer=TRAINER, device="cpu")
    assert read_image_signatures(release_directory / "new") == expected
    assert (
        read_image_signatures(run_nnunet_predict(dataset, release_directory / "stock", TRAINER, "Done", "2d"))
        == expected
    )


def test_report_reads_finished_run():
    assert "3 cases of 3 patients" in report(1, "Done").read_text()


def test_fuse_apply_gives_same_masks(release_directory):
    directory = release_directory / "fusion"
    fuse.apply([directory / "good", directory / "poor"], release_directory / "fused", directory / "fusion.json")
    assert read_image_signatures(release_directory / "fused") == read_image_signatures(directory / "masks")


def test_survival_predict_gives_same_table(release_directory):
    survival.predict(release_directory / "new.csv", dataset=2, model=release_directory / "survival" / "model.json")
    assert (release_directory / "new.csv").read_text() == (
        release_directory / "survival" / "predictions.csv"
    ).read_text()
