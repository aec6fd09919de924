import math

import optuna
import pytest

from nnunet_meta import UserError
from nnunet_meta import planner as planner_module
from nnunet_meta.commands.run import run
from nnunet_meta.commands.status import status
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.model_directory import ModelDirectory
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.resolver import count_stages, get_recipe
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.samplers.history import PROPOSAL_ATTRIBUTE
from nnunet_meta.search.candidates import resolve_candidate
from nnunet_meta.search.config import BaseRecipe
from nnunet_meta.testing.plans import build_synthetic_plans
from nnunet_meta.utils.filesystem import read_json
from nnunet_meta.utils.plugins import load_plugin
from tests.helpers.support import (
    SHORT_TRAINING,
    TINY_RECIPE,
    TRAINER,
    build_trainer,
    format_assignments,
    open_search,
    run_command,
    run_search_in_process,
)
from tests.helpers.workers import complete_search

PLANNERS = {
    "PSOGAUNetPlanner": ("pso-ga-unet", "pso-ga"),
    "GAUNet3PlusPlanner": ("ga-unet3plus", "aging-ga"),
    "CSOResNetUNetPlanner": ("cso-resnet-unet", "cso"),
    "DOGHNNPlanner": ("doghnn", "pso"),
    "FTraUNetPlanner": ("ftra-unet", "ssho"),
}


def restrict_method_space(method, base):
    base_recipe = BaseRecipe(method=method)
    space = SearchSpace.from_table(load_method(method).space, method)
    stages = count_stages(resolve_candidate(base, base_recipe, {}))
    return space.restrict_dimensions(
        base_recipe.keys, stages, lambda values: resolve_candidate(base, base_recipe, values), strict_source=method
    )


@pytest.mark.parametrize("method", [method for method, _ in PLANNERS.values()])
def test_every_value_of_paper_space_builds_its_network(method):
    base, base_recipe = build_synthetic_plans((256, 256)), BaseRecipe(method=method)
    space = restrict_method_space(method, base)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    values = space.suggest(study.ask(), base_recipe.recipe)
    recipe = get_recipe(resolve_candidate(base, base_recipe, values)).get_settings()
    assert recipe["architecture"] == load_method(method).recipe.architecture
    assert recipe["batch_size"] <= values.pop("batch_size", recipe["batch_size"])
    assert values.items() <= recipe.items()


def test_unet3plus_space_has_parameters_per_level():
    space, study = restrict_method_space("ga-unet3plus", build_synthetic_plans((64, 64))), optuna.create_study()
    published = space.filter_values(load_method("ga-unet3plus").recipe.get_settings())
    study.enqueue_trial(space.to_trial_params(published))
    trial = study.ask()
    assert published.items() <= space.suggest(trial, BaseRecipe().keys).items()
    assert [trial.params[f"filters_{level}"] for level in range(5)] == [32, 32, 64, 128, 128]
    assert space.filter_values({"filters": [32, 32, 64], "upsampling": "transposed", "lr": [1e-4]}) == {}


@pytest.mark.parametrize("planner", PLANNERS)
def test_paper_planner_writes_plans_that_its_trainer_accepts(dataset, planner, monkeypatch):
    (method, sampler), sessions = PLANNERS[planner], []

    def search_in_process(_, **settings):
        sessions.append(session := open_search(**settings))
        complete_search(session)
        return dataset.get_plans_path(session.search.config.name)

    monkeypatch.setattr(planner_module, "search", search_in_process)
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    (dataset.raw / "nnunet_meta.toml").write_text(
        f"trials = 3\nbase_plans = 'nnUNetPlans'\nset = {format_assignments(TINY_RECIPE)}"
    )
    plans = load_plugin("planner", planner)(1).plan_experiment()

    name, search = load_method(method).trainer, sessions[0].search
    assert (plans["plans_name"], search.config.sampler) == (planner.replace("Planner", "Plans"), sampler)
    assert [record.is_complete for record in search.trial_log.read_records()] == [True] * 5
    assert search.get_confirmed_model_directory(0).name.startswith(TRAINER)
    recipe = build_trainer(dataset.get_plans_path(plans["plans_name"]), trainer=name).recipe
    assert recipe.architecture == load_method(method).recipe.architecture
    assert recipe == get_recipe(read_json(search.model_directory / "plans.json")["configurations"]["2d"])
    assert search.model_directory.name.startswith(name)


def test_nnunet_commands_plan_and_train_with_paper_planner():
    dataset = write_dataset(generate_phantoms(15, 1), 1)
    (dataset.raw / "nnunet_meta.toml").write_text(f"trials = 2\nset = {format_assignments(TINY_RECIPE)}")
    run_command("nnUNetv2_plan_and_preprocess", "-d", 1, "-pl", "GAUNet3PlusPlanner", "-npfp", 1, "-np", 1, "-c", "2d")
    run_command(
        "nnUNetv2_train", 1, "2d", 1, "-tr", "nnUNetTrainerGAUNet3Plus", "-p", "GAUNet3PlusPlans", "-device", "cpu"
    )
    model = dataset.get_model_directory("nnUNetTrainerGAUNet3Plus", "GAUNet3PlusPlans", "2d")
    assert len(ModelDirectory(model).find_checkpoints()) == 2


def test_run_compares_paper_network_with_baseline(dataset):
    report = run(1, method="cso-resnet-unet", trials=2, set={**TINY_RECIPE, "encoder": "resnet18", "lr": 0.001})
    assert (report.winner, report.recipe["encoder"]) == ("finalist", "resnet18")
    assert "nnU-Net's recipe" in report.baseline
    assert not any(key in report.baseline for key in ("encoder", "filters", "lr="))
    assert report.comparison.cases == 6
    assert "-tr nnUNetTrainerResNetUNet" in report.commands[0]


def test_budget_search_runs_generations_at_low_fidelity_and_trains_winner_at_higher(dataset, monkeypatch):
    monkeypatch.setattr("nnunet_meta.search.budget.cost_model.CostModel.estimate_step_seconds", lambda *_: 120)
    monkeypatch.setattr("nnunet_meta.search.budget.generations.MIN_TRIAL_STEPS", 1)
    monkeypatch.setattr("nnunet_meta.search.budget.generations.compute_target_steps", lambda _: math.inf)
    monkeypatch.setattr("nnunet_meta.search.final_deadline.create_time_budget", lambda *_: None)
    monkeypatch.setattr("nnunet_meta.recipe.paper_scaling.MIN_PATCH_VOXELS", 16 * 16)
    keys = {"batch_size": 2, "mirror_axes": [], "depth": 3}
    session = open_search(method="pso-ga-unet", budget="1h", trials=7, workers=1, set=keys)
    assert "2 generations of 4" in str(session.plan)
    complete_search(session)

    *trials, final = (trial for trial in status(1)["trials"] if trial["state"] == "COMPLETE")
    assert [trial["recipe"]["patch_size"] for trial in trials] == [[16, 16]] * 7
    assert {trial["recipe"]["filters"] for trial in trials} <= {4, 8, 16}
    assert final["recipe"]["patch_size"] == [32, 32]
    # After one step, any lead over the published recipe is noise.
    assert final["candidate"] == 1
    # Only a particle that the second generation has moved has a velocity.
    proposals = [trial.system_attrs.get(PROPOSAL_ATTRIBUTE, {}) for trial in session.search.trial_log.study.trials]
    assert [any(proposal.get("memory") for proposal in part) for part in (proposals[:4], proposals[4:])] == [
        False,
        True,
    ]
    entry = read_json(session.search.model_directory / "plans.json")["configurations"]["2d"]["nnunet_meta"]
    assert "1/8 of the width, 1/2 of the resolution" in entry["departures"][0]
    assert "1/8 of the width, full resolution" in entry["departures"][1]


def test_paper_protocol_trains_each_candidate_for_published_epochs(dataset):
    keys = {"filters": 4, "max_filters": 16, "scale_filters": 4, "epochs": 14}
    trials = run_search_in_process(method="ga-unet3plus", paper_protocol=True, trials=3, set=keys)["trials"]
    candidates = [trial for trial in trials if not trial["is_baseline"]]
    # One pass over 19 slices takes two batches of 16.
    lengths = [(trial["recipe"]["epochs"], trial["recipe"]["iterations_per_epoch"]) for trial in candidates]
    assert lengths == [(13, 2), (13, 2), (14, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"method": "doghnn"}, "no published protocol"), ({"method": "pso-ga-unet", "budget": "1h"}, "Drop --budget")],
)
def test_paper_protocol_rejects_incompatible_options(dataset, options, message):
    with pytest.raises(UserError, match=message):
        open_search(paper_protocol=True, set=SHORT_TRAINING, **options)


def test_paper_planner_rejects_other_method(dataset):
    (dataset.raw / "nnunet_meta.toml").write_text("method = 'doghnn'")
    with pytest.raises(UserError, match="FTraUNetPlanner uses 'ftra-unet'"):
        load_plugin("planner", "FTraUNetPlanner")(1)
