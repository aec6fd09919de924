"""A search, its plans and its model in format 1, as `search` left them. Later versions must still open them."""

import shutil

import numpy as np
import pytest
import torch

from nnunet_meta import UserError
from nnunet_meta.commands.status import status
from nnunet_meta.data.dataset import Dataset
from nnunet_meta.holdout.prediction import load_predictor
from tests.helpers.paths import REPOSITORY
from tests.helpers.support import TRAINER, build_trainer

FIXTURE_DIRECTORY = REPOSITORY / "tests" / "fixtures" / "format_v1"
IMAGE = torch.linspace(-2, 2, 32 * 32).reshape(1, 1, 32, 32)


@pytest.fixture
def stored_dataset():
    dataset = Dataset("Dataset001_Phantoms")
    shutil.copytree(FIXTURE_DIRECTORY / "search", dataset.get_search_directory("MetaPlans", "2d"))
    shutil.copytree(FIXTURE_DIRECTORY / "model", dataset.get_model_directory(TRAINER, "MetaPlans", "2d"))
    dataset.preprocessed.mkdir(parents=True)
    for path in (FIXTURE_DIRECTORY / "MetaPlans.json", FIXTURE_DIRECTORY / "model" / "dataset.json"):
        shutil.copy(path, dataset.preprocessed)
    return dataset


def test_stored_search_opens_and_matches_its_plans(stored_dataset):
    result = status(1)
    assert (result["stage"], len(result["trials"])) == ("finished", 4)
    assert (
        result["best"]["recipe"].items()
        <= build_trainer(stored_dataset.get_plans_path("MetaPlans")).recipe.get_settings().items()
    )


def test_stored_model_reproduces_its_logits(stored_dataset):
    predictor = load_predictor(stored_dataset.get_model_directory(TRAINER, "MetaPlans", "2d"), [0], "cpu")
    logits = predictor.predict_logits_from_preprocessed_data(IMAGE).float().numpy()
    assert logits == pytest.approx(np.load(FIXTURE_DIRECTORY / "logits.npy"), abs=0.01)


def test_newer_format_is_rejected(stored_dataset):
    plans, model = (
        stored_dataset.get_plans_path("MetaPlans"),
        stored_dataset.get_model_directory(TRAINER, "MetaPlans", "2d"),
    )
    readers = {
        stored_dataset.get_search_directory("MetaPlans", "2d") / "search.json": lambda: status(1),
        plans: lambda: build_trainer(plans),
        model / "plans.json": lambda: load_predictor(model, [0], "cpu"),
    }
    for path, read in readers.items():
        path.write_text(path.read_text().replace('"format": 1', '"format": 2, "novelty": 0'))
        with pytest.raises(UserError, match=r"has format 2.*Upgrade nnunet-meta"):
            read()
