import shutil
from collections import Counter
from functools import partial
from itertools import product

import pytest
import torch

from nnunet_meta import UserError
from nnunet_meta.commands.run import run
from nnunet_meta.commands.search import search
from nnunet_meta.commands.status import format_status, status
from nnunet_meta.data.grouping import find_shared_patients
from nnunet_meta.data.patients import read_patients
from nnunet_meta.nnunet_compat import find_checkpoint
from nnunet_meta.search import final_plan
from nnunet_meta.search.budget.profiler import StepProfiler
from nnunet_meta.search.plan import SubmissionPlan
from nnunet_meta.training.trainer import RecipeTrainer
from nnunet_meta.utils.filesystem import read_json
from tests.helpers.support import (
    SHORT_TRAINING,
    TINY_RECIPE,
    TRAINER,
    flatten_weights,
    open_search,
    read_dataset_folds,
    run_search_in_process,
)
from tests.helpers.workers import SHALLOW_RECIPE, complete_search, list_outcomes

# The fixture `constant_step_time` replaces it.
PROFILE_STEP = StepProfiler._profile_step


@pytest.mark.parametrize("sampler", ["auto", "tpe", "random"])
def test_search_confirms_finalist_and_exports_winner(dataset, sampler):
    result = run_search_in_process(sampler=sampler, trials=7, set=SHALLOW_RECIPE)
    trials = [trial for trial in result["trials"] if trial["state"] == "COMPLETE"]
    rung_trials = [trial for trial in trials if trial["fold"] is None]
    final_trials = [trial for trial in trials if trial["fold"] is not None]

    assert rung_trials[0]["is_baseline"]
    assert len({str(trial["recipe"]) for trial in rung_trials}) == 7
    finalist = max(rung_trials[1:], key=lambda trial: trial["value"])
    assert {trial["candidate"] for trial in final_trials} == {0, finalist["candidate"]}
    assert result["stage"] == "finished"
    assert result["best"]["dice"] == max(trial["dice"] for trial in final_trials)
    model_directory = dataset.get_model_directory(TRAINER, "MetaPlans", "2d")
    for plans_file in (dataset.get_plans_path("MetaPlans"), model_directory / "plans.json"):
        assert read_json(plans_file)["configurations"]["2d"]["nnunet_meta"]["recipe"] == result["best"]["recipe"]
    assert find_checkpoint(model_directory / "fold_0")


def test_best_candidates_are_promoted_and_continue_from_their_weights(dataset, monkeypatch):
    monkeypatch.setattr("nnunet_meta.search.budget.allocation.MIN_RUNG_STEPS", 2)
    train_epochs, trainings = RecipeTrainer.train_epochs, []

    def train_and_record(trainer, *arguments, **keywords):
        initial_weights, has_optimizer_state = flatten_weights(trainer.network), bool(trainer.optimizer.state)
        epoch_seconds = train_epochs(trainer, *arguments, **keywords)
        if trainer.is_trial:
            trainings.append(
                (initial_weights, flatten_weights(trainer.network), has_optimizer_state, len(epoch_seconds))
            )
        return epoch_seconds

    monkeypatch.setattr(RecipeTrainer, "train_epochs", train_and_record)
    trials = run_search_in_process(trials=7, set={**SHALLOW_RECIPE, "epochs": 9, "optimizer": "adam"})["trials"]
    trials = [trial for trial in trials if trial["fold"] is None and trial["state"] == "COMPLETE"]
    first, second = ([trial for trial in trials[1:] if trial["rung"] == rung] for rung in (0, 1))
    promoted = {trial["candidate"] for trial in second}
    assert 2 <= len(second) < len(first) == 6
    assert max(first, key=lambda trial: trial["value"])["candidate"] in promoted
    assert {trial["recipe"]["epochs"] for trial in first} == {2}
    assert {trial["recipe"]["epochs"] for trial in second} == {6}

    trainings_by_key = dict(zip([(trial["candidate"], trial["rung"]) for trial in trials], trainings, strict=True))
    for candidate in promoted:
        initial_weights, _, has_optimizer_state, epoch_count = trainings_by_key[candidate, 1]
        assert torch.equal(initial_weights, trainings_by_key[candidate, 0][1])
        assert (has_optimizer_state, epoch_count) == (True, 6 - 2)
    assert not list(dataset.get_search_directory("MetaPlans", "2d").glob("states/*"))


def test_portfolio_includes_long_training_recipes_only_for_long_first_rung(dataset):
    short, long = (open_search(name=f"E{epochs}", set={"epochs": epochs}).search.config for epochs in (2, 1000))
    assert {values["optimizer"] for values in short.portfolio} == {"muon"}
    assert len(long.portfolio) == len(short.portfolio) + 2
    assert long.scoring_cases == sorted(long.scoring_cases)


def test_dry_run_returns_plan_and_stores_nothing(dataset):
    options = {"trials": 4, "set": SHALLOW_RECIPE, "folds": [1], "device": "cpu", "dry_run": True}
    plan = run(1, **options)
    assert (plan.rungs, plan.rung_unit, plan.max_candidates) == ([4], "steps", 4)
    assert (plan.baseline_epochs, plan.folds) == (2, [0, 1])
    assert "rungs of 4 steps" in str(plan)
    expected = SubmissionPlan({"prepare": 1, "rungs": 3, "confirmation": 2, "folds": 1, "report": 1})
    assert run(1, **options, workers=3, partition="any", time_limit="1h") == expected
    assert not dataset.results.exists()


def test_candidates_read_no_validation_or_test_case(dataset, monkeypatch):
    """Their files are empty until the finalist is selected, except while the launcher checks the dataset."""
    hidden_cases = read_dataset_folds(dataset)[0].val + dataset.list_test_cases()
    hidden_files = {
        path: path.read_bytes()
        for directory, case in product((dataset.raw, dataset.preprocessed), hidden_cases)
        for path in directory.rglob(f"{case}*")
    }

    def hide_files():
        for path in hidden_files:
            path.write_bytes(b"")

    def call_with_hidden_files(function, *arguments):
        hide_files()
        result = function(*arguments)
        for path, content in hidden_files.items():
            path.write_bytes(content)
        return result

    monkeypatch.setattr(
        StepProfiler, "_profile_step", lambda *arguments: call_with_hidden_files(PROFILE_STEP, *arguments)
    )
    plan_final_training = partial(call_with_hidden_files, final_plan.plan_final_training)
    monkeypatch.setattr(final_plan, "plan_final_training", plan_final_training)
    session = open_search(trials=6, set={**SHALLOW_RECIPE, "early_stopping": 3})
    hide_files()
    complete_search(session)

    assert len(hidden_files) > 3 * len(hidden_cases)
    assert Counter(trial["state"] for trial in status(1)["trials"]) == {"COMPLETE": 8}
    inner, patients = session.search.config.inner, read_patients(dataset)
    assert not find_shared_patients(inner.train + inner.val, hidden_cases, patients)
    assert not find_shared_patients(inner.train, inner.val, patients)


def test_seed_determines_search_and_must_match_to_resume(dataset):
    options = {"trials": 6, "set": SHALLOW_RECIPE}
    first, repeated = (run_search_in_process(name=name, seed=1, **options) for name in ("A", "B"))
    assert list_outcomes(first) == list_outcomes(repeated)
    with pytest.raises(UserError, match="taken by a search with another --seed"):
        search(1, name="A", seed=2, **options)
    assert status(1, "A") == first
    assert list_outcomes(run_search_in_process(name="A", seed=2, overwrite=True, **options)) != list_outcomes(first)


def test_search_continues_after_divergence_and_out_of_memory(dataset, tmp_path, monkeypatch):
    (space := tmp_path / "space.toml").write_text('lr = [0.01, 1e30]\npooling = ["strided", "max"]')
    session, train_step = (
        open_search(space=space, trials=5, sampler="random", set=TINY_RECIPE),
        RecipeTrainer.train_step,
    )

    def exhaust_memory(trainer, batch):
        if trainer.recipe.pooling == "max":
            torch.empty(2**60, dtype=torch.uint8)
        return train_step(trainer, batch)

    monkeypatch.setattr(RecipeTrainer, "train_step", exhaust_memory)
    complete_search(session)
    result = status(1)
    failures = Counter(trial["failure"] for trial in result["trials"] if trial["state"] == "FAIL")
    assert failures == {"diverged": 1, "out of memory": 2}
    assert result["stage"] == "finished"
    assert "failed: diverged" in format_status(result)


def test_equivalent_recipes_train_once(dataset, tmp_path):
    (space := tmp_path / "space.toml").write_text("max_filters = [8, 256, 512]")
    trials = run_search_in_process(space=space, trials=9, set={**SHORT_TRAINING, "filters": 4})["trials"]
    assert (
        sum(trial["state"] == "COMPLETE" and trial["rung"] == 0 and not trial["is_baseline"] for trial in trials) == 2
    )


def test_search_without_successful_candidate_reports_cause(dataset, tmp_path):
    (space := tmp_path / "space.toml").write_text("lr = [1e30, 1e31]")
    with pytest.raises(UserError, match="No candidate finished its training: diverged"):
        run_search_in_process(space=space)


def test_search_finishes_without_raw_directory_and_after_partial_journal_line(dataset, monkeypatch):
    shutil.rmtree(dataset.raw)
    monkeypatch.delenv("nnUNet_raw")
    state = open_search(trials=2, set=SHALLOW_RECIPE).search
    assert state.trial_log.read_records() == []
    with (state.directory / "journal.log").open("a") as journal:
        journal.write('{"op_code": 4, "wor')
    assert run_search_in_process(trials=2, set=SHALLOW_RECIPE)["stage"] == "finished"
