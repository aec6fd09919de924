import shutil
import socket

import pytest
import torch

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from nnunet_meta.commands.run import run
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.inference.loading import TrainedModel
from nnunet_meta.inference.model_files import ModelFiles
from nnunet_meta.nnunet_compat import find_checkpoint
from nnunet_meta.recipe.schema import NETWORK_KEYS
from nnunet_meta.search.budget.profiler import StepProfiler
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.workers.trial_runner import TrainingRunner
from nnunet_meta.utils.filesystem import read_json, write_json
from tests.helpers.support import RESENC, SHORT_TRAINING, TRAINER, build_trainer, open_search, read_final_weights
from tests.helpers.workers import SHALLOW_RECIPE, complete_search


@pytest.fixture(autouse=True)
def constant_step_time(monkeypatch):
    monkeypatch.setattr(StepProfiler, "_profile_step", lambda self, step: self.timings.append((step, 0.1)) or 0.1)


@pytest.fixture
def source(dataset):
    """A model of fold 0, which is narrower and shallower than the planned network."""
    build_trainer(plan(1, name="Source", set=SHALLOW_RECIPE | {"dropout": 0.1})).run_training()
    return dataset.get_model_directory(TRAINER, "Source", "2d")


def write_foreign_model(dataset, directory, base_plans):
    """Write a stock model of an absent dataset with three channels and other labels, and return its weights."""
    plans = read_json(dataset.get_plans_path(base_plans)) | {"dataset_name": "Dataset900_Absent"}
    arguments = plans["configurations"]["2d"]["architecture"]["arch_kwargs"]
    arguments["features_per_stage"], arguments["strides"][1] = [6] * arguments["n_stages"], [1, 2]
    write_json(directory / "plans.json", plans)
    channels = {"channel_names": {"0": "R", "1": "G", "2": "B"}, "labels": {"background": 0, "a": 1, "b": 2}}
    write_json(directory / "dataset.json", dataset.read_dataset_json() | channels)
    checkpoint = {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "2d"}}
    path = directory / "fold_all" / "checkpoint_final.pth"
    path.parent.mkdir()
    torch.save(checkpoint, path)
    weights = TrainedModel(ModelFiles.open(directory))._build_network_from_plans().state_dict()
    torch.save(checkpoint | {"network_weights": weights}, path)
    return weights


@pytest.mark.parametrize(("base_plans", "trainer_name"), [("nnUNetPlans", "nnUNetTrainerMetaFast"), (RESENC, TRAINER)])
def test_pretrained_stock_model_loads_across_channels_and_labels(dataset, tmp_path, base_plans, trainer_name):
    weights = write_foreign_model(dataset, tmp_path / "foreign", base_plans)
    trainer = build_trainer(plan(1, pretrained=tmp_path / "foreign", set={"dropout": 0.1}), trainer=trainer_name)
    trainer.initialize()
    (first_name, first_kernel), *parameters = trainer.network.named_parameters()
    torch.testing.assert_close(first_kernel.sum(1), weights[first_name].sum(1))
    for name, parameter in parameters:
        if name.endswith("weight"):
            assert torch.equal(parameter, weights[name]) != ("seg_layers" in name)


@pytest.mark.usefixtures("without_html_page")
def test_fine_tuned_run_is_offline_and_loads_without_source(source, monkeypatch):
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("opened a connection"))
    report = run(1, no_search=True, pretrained=source, set=SHORT_TRAINING | {"lr": 1e-9})
    assert report.model.endswith("fine-tuned")
    expected = read_final_weights(source / "fold_0")
    shutil.rmtree(source)
    for name, parameter in TrainedModel(ModelFiles.open(report.model_folder)).load_network("0").named_parameters():
        torch.testing.assert_close(parameter, expected[name])


def test_pretrained_network_is_fixed_for_user_and_search(source):
    for keys in ({"filters": 8}, {"norm": "batch"}, {"architecture": "resenc"}, {"depth": 4}, {"pooling": "max"}):
        with pytest.raises(UserError, match=f"{next(iter(keys))} would change the network"):
            plan(1, pretrained=source, set=keys)
    session = open_search(pretrained=source, set=SHORT_TRAINING)
    config, base = session.search.config, TrainingRunner(session.search, session.execution).base
    assert "lr" in config.space.dimensions
    expected = base.measure_network(base.resolve_recipe(config.start.keys))
    for key in config.space.dimensions.keys() & NETWORK_KEYS - {"dropout"}:
        for value in config.space.dimensions[key].probe_values:
            assert base.measure_network(resolve_candidate(base, config.start, {key: value})) == expected


def test_pretrained_model_is_refused_if_it_saw_scored_patients(source):
    with pytest.raises(UserError, match="has seen the patients of the test cases"):
        run(1, pretrained=source, no_search=True, test_fraction=0.4)
    with pytest.raises(UserError, match="validation patients of fold 1"):
        run(1, pretrained=source / "fold_0", no_search=True, folds=[1])
    with pytest.raises(UserError, match="validation patients of fold 1"):
        build_trainer(plan(1, pretrained=source), fold=1).initialize()
    write_dataset(generate_phantoms(15, 2, (32, 32)), 2, test_fraction=0.6)
    with pytest.raises(UserError, match="has seen the patients of the test cases"):
        plan(2, pretrained=source)


def test_pretrained_checkpoint_must_not_be_overwritten_or_changed(source):
    with pytest.raises(UserError, match="input"):
        plan(1, name="Source", pretrained=source, overwrite=True)
    plans_path = plan(1, pretrained=source)
    find_checkpoint(source / "fold_0").write_bytes(b"")
    with pytest.raises(UserError, match="is missing or has changed"):
        build_trainer(plans_path).initialize()
