import pytest
import torch

from nnunet_meta import UserError
from nnunet_meta.commands.run import run
from nnunet_meta.commands.status import status
from nnunet_meta.ensemble.top_k import _plan_runners_up
from nnunet_meta.holdout.checks import read_model_configuration
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.search.budget.cost_model import CostModel
from nnunet_meta.search.population import leaders
from nnunet_meta.search.state import find_search
from nnunet_meta.training.trainer import RecipeTrainer
from tests.helpers.support import build_trainer, flatten_weights, read_base_plans, read_final_weights
from tests.helpers.workers import POPULATION_OPTIONS, SHALLOW_NETWORK, complete_search, shorten_population_search


def test_search_share_follows_budget(dataset, monkeypatch):
    monkeypatch.setattr(CostModel, "estimate_step_seconds", lambda *_: 0.1)
    short, medium, long = (run(1, budget=budget, set=SHALLOW_NETWORK, dry_run=True) for budget in ("5m", "1h", "100h"))
    assert 1 == short.max_candidates < medium.max_candidates < long.max_candidates
    assert medium.final_training_seconds > 0.7 * medium.seconds
    assert (medium.folds, medium.baseline_epochs) == ([0], None)
    assert (long.folds, long.baseline_epochs) == ([0, 1, 2, 3, 4], 1000)


def test_fold_continues_last_leader_and_plans_replay_its_schedule(dataset, monkeypatch):
    # The last challenger always wins.
    monkeypatch.setattr(leaders, "select_leader", lambda members, _: members[-1])
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)
    epochs, run_steps = [], RecipeTrainer._run_training_steps

    def record_epoch(trainer):
        first_weights = flatten_weights(trainer.network)
        run_steps(trainer)
        rate = trainer.settings["lr"], trainer.optimizer.param_groups[0]["weight_decay"]
        epochs.append((trainer.is_trial, trainer.current_epoch, first_weights, flatten_weights(trainer.network), rate))

    monkeypatch.setattr(RecipeTrainer, "_run_training_steps", record_epoch)
    with shorten_population_search():
        report = run(1, **POPULATION_OPTIONS)

    members = [epoch for epoch in epochs if epoch[0]]
    _, first_epoch, first_weights, *_ = epochs[len(members)]
    assert first_epoch == members[-1][1] + 1 > 1
    assert torch.equal(first_weights, members[-1][3])
    assert torch.equal(members[-1][2], members[-2][2])
    assert "took over" in report.page.read_text()
    assert status(1)["stage"] == "finished"
    assert not list(dataset.results.rglob("states/*"))
    search = find_search(dataset, "MetaPlans", None)
    runners_up = _plan_runners_up(search, CostModel(read_base_plans(dataset), search.config.cost_weights), 6)
    assert len({str(get_recipe(configuration)) for configuration in runners_up.values()}) == 6

    assert get_recipe(read_model_configuration(report.model_folder)).phases
    delivered_rates = {epoch[1]: epoch[4] for epoch in epochs}
    epochs.clear()
    trainer = build_trainer(dataset.get_plans_path("MetaPlans"), fold=1)
    trainer.on_train_start()
    trainer.train_epochs(first_epoch + 1)
    assert [epoch[4] for epoch in epochs] == [delivered_rates[index] for index in range(first_epoch + 1)]


def test_larger_budget_continues_every_fold_of_finished_model(dataset, monkeypatch):
    monkeypatch.setattr("nnunet_meta.workflows.run.write_page", lambda *_, **__: None)
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)
    options, starts = {"set": SHALLOW_NETWORK, "folds": [1], "workers": 1}, []
    monkeypatch.setattr(
        RecipeTrainer,
        "print_plans",
        lambda trainer: starts.append((trainer.current_epoch, flatten_weights(trainer.network))),
    )
    with shorten_population_search(60):
        first = run(1, budget="1h", **options)
        first_weights = [read_final_weights(first.model_folder / f"fold_{fold}") for fold in (0, 1)]
        with pytest.raises(UserError, match="run -f 0 1 --seeds 1"):
            run(1, budget="70m", **options | {"folds": [0]})
        with pytest.raises(UserError, match="another --budget"):
            run(1, budget="50m", **options)
        run(1, budget="70m", dry_run=True, **options)
        assert status(1)["budget_seconds"] == 3600
        second = run(1, budget="70m", **options)
        assert run(1, budget="70m", **options).model_dice == second.model_dice

    assert [epoch for epoch, _ in starts] == [0, 0, first.recipe["epochs"], first.recipe["epochs"]]
    for weights, (_, initial_weights) in zip(first_weights, starts[2:], strict=True):
        kernel = next(iter(weights.values())).flatten()
        assert torch.isin(kernel, initial_weights).all()
    assert second.recipe["epochs"] > first.recipe["epochs"]
    assert second.model_dice != first.model_dice
    assert (status(1)["stage"], status(1)["budget_seconds"]) == ("finished", 4200)
    assert len(list(dataset.searches_directory.rglob("checkpoint_final*"))) == 2
