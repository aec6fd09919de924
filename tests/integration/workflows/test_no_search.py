import re
import shutil

import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.plan import plan
from nnunet_meta.commands.run import run
from nnunet_meta.commands.status import status
from nnunet_meta.data.conversion.writer import write_dataset
from nnunet_meta.data.synthetic import generate_phantoms
from nnunet_meta.holdout.checks import read_model_configuration
from nnunet_meta.recipe.fast import create_fraction_counter, resolve_fast_recipe
from nnunet_meta.recipe.resolver import get_recipe
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.search.budget.cost_model import CostModel, RuntimeEstimator
from nnunet_meta.search.budget.fixed_recipe import TrainingBudget
from nnunet_meta.search.budget.profiler import StepProfiler
from nnunet_meta.search.config import ExecutionConfig
from nnunet_meta.testing.plans import build_synthetic_plans
from tests.helpers.support import TRAINER, build_trainer, hash_directory, read_base_plans, read_dataset_folds
from tests.helpers.workers import SHALLOW_RECIPE, complete_search


@pytest.fixture
def profiled_seconds(monkeypatch):
    """Replaces profiling by a step time in proportion to the multiplications, and lists the profiled times."""
    seconds = []

    def profile_step(profiler, configuration):
        size = profiler.base.measure_network(configuration)
        seconds.append(0.01 + 2e-8 * configuration["batch_size"] * size.multiplication_count)
        profiler.timings.append((configuration, seconds[-1]))
        return seconds[-1]

    monkeypatch.setattr(StepProfiler, "_profile_step", profile_step)
    return seconds


@pytest.mark.usefixtures("profiled_seconds")
def test_no_search_trains_only_fast_recipe_and_resumes(dataset, monkeypatch):
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)
    options = {"no_search": True, "folds": [1], "workers": 2, "set": SHALLOW_RECIPE}
    report = run(1, **options)

    assert report.model.startswith("folds 0 1")
    assert (report.comparison, report.judged_on, report.recipe["optimizer"]) == (None, "test", "muon")
    assert report.model_interval[0] <= report.model_dice <= report.model_interval[1]
    for text in (str(report), report.page.read_text()):
        assert "95% interval" in text
        assert "the fast recipe" in text
        assert "training failed" not in text
    assert "Confirmation" not in report.page.read_text()
    splits = read_model_configuration(report.model_folder)["nnunet_meta"]["splits"]
    assert splits[0]["train"] == read_dataset_folds(dataset)[0].train
    assert [(trial["fold"], trial["is_baseline"]) for trial in status(1)["trials"]] == [(0, False), (1, False)]

    model_files = hash_directory(report.model_folder)
    with pytest.raises(UserError, match="another --recipe"):
        run(1, **options, recipe="stock")
    monkeypatch.setattr("nnunet_meta.workflows.run.write_page", lambda *_, **__: report.page)
    assert run(1, **options).model_dice == report.model_dice
    assert (hash_directory(report.model_folder), status(1)["stage"]) == (model_files, "finished")


@pytest.mark.usefixtures("without_html_page", "profiled_seconds")
def test_no_search_compares_stock_recipe_with_user_baseline_on_few_patients(nnunet_root, monkeypatch):
    monkeypatch.setattr("nnunet_meta.workflows.run.supervise_search", complete_search)
    dataset = write_dataset(generate_phantoms(5, 1, (32, 32)), 1)
    shutil.rmtree(dataset.raw / "labelsTs")
    build_trainer(plan(1, name="Earlier", set=SHALLOW_RECIPE)).run_training()
    earlier = dataset.get_model_directory(TRAINER, "Earlier", "2d")
    report = run(1, no_search=True, recipe="stock", baseline=earlier, set=SHALLOW_RECIPE)
    assert (report.recipe["optimizer"], report.comparison.patients) == ("sgd", 1)
    assert report.model.endswith("nnU-Net's recipe, shortened")


@pytest.mark.usefixtures("dataset")
@pytest.mark.parametrize("recipe", ["fast", "stock"])
def test_no_search_plan_divides_budget_between_folds(recipe, profiled_seconds):
    result = run(1, no_search=True, recipe=recipe, budget="2h", folds=[1], workers=1, dry_run=True)
    assert 0.9 * 7200 < 2 * result.final_training_seconds < 7200
    assert re.search(r"patch 32x32, \d+ to \d+ filters, batch \d+\n.* steps, [\d.]+% of nnU-Net's 250,000", str(result))


@pytest.mark.usefixtures("profiled_seconds")
def test_no_search_without_budget_plans_length_of_fast_trainer(dataset):
    base = read_base_plans(dataset)
    expected = get_recipe(resolve_fast_recipe(base, create_fraction_counter(base), Recipe()))
    assert f"{expected.step_count:,} steps" in str(run(1, no_search=True, dry_run=True))


@pytest.mark.usefixtures("dataset")
def test_no_search_refuses_unaffordable_network_without_profiling_it(profiled_seconds):
    with pytest.raises(UserError, match=r"too small for .* Give --budget"):
        run(1, no_search=True, recipe="stock", budget="20s")
    assert max(profiled_seconds) < 1


def test_training_budget_keeps_patch_if_smaller_one_slows_prediction():
    base = build_synthetic_plans((128, 192))
    base.plans["transpose_forward"] = [0, 1, 2]
    fingerprint = {"shapes_after_crop": [[1, 128, 192]], "spacings": [[999, *base.configuration["spacing"]]]}
    # The step time depends only on the layer count, and is too long for the rule's minimum step count.
    estimator = RuntimeEstimator(CostModel(base, [0.005, 0, 0, 0, 0, 0]), fingerprint)
    counts = {"worker_count": 1, "local_worker_count": 1, "test_case_count": 20, "baseline_fold_count": 1}
    execution = ExecutionConfig(device="cpu", folds=[0], with_report=True, **counts)
    budget = TrainingBudget(estimator, execution, 10, budget=80, elapsed_seconds=0)
    assert resolve_fast_recipe(base, budget.count_steps, Recipe())["patch_size"] != [128, 192]
    assert budget.resolve_recipe("fast", Recipe())["patch_size"] == [128, 192]


@pytest.mark.parametrize(("baseline_mode", "model_count"), [("none", 1), ("equal-time", 2)])
def test_training_budget_is_shared_by_folds_seeds_and_baseline(baseline_mode, model_count):
    base = build_synthetic_plans((32, 32))
    base.plans["transpose_forward"] = [0, 1, 2]
    fingerprint = {"shapes_after_crop": [[1, 32, 32]], "spacings": [[999, *base.configuration["spacing"]]]}
    estimator = RuntimeEstimator(CostModel(base, [0.005, 0, 0, 0, 0, 0]), fingerprint)
    counts = {"worker_count": 1, "local_worker_count": 1, "test_case_count": 20, "baseline_fold_count": 1}
    single, repeated = (
        TrainingBudget(estimator, ExecutionConfig(device="cpu", with_report=True, **counts, **fields), 10, 1e5, 0, mode)
        for fields, mode in (({"folds": [0]}, "none"), ({"folds": [0, 1], "seed_count": 3}, baseline_mode))
    )
    configuration = base.resolve_recipe(Recipe())
    ratio = single.count_steps(configuration) / repeated.count_steps(configuration)
    assert 6 * model_count < ratio < 6.1 * model_count


def test_training_budget_drops_mirroring_instead_of_refusing():
    base = build_synthetic_plans((32, 32, 32))
    base.plans["transpose_forward"] = [0, 1, 2]
    fingerprint = {"shapes_after_crop": [[64, 64, 64]], "spacings": [base.configuration["spacing"]]}
    estimator = RuntimeEstimator(CostModel(base, [0.005, 0, 0, 0, 0, 0]), fingerprint)
    counts = {"worker_count": 1, "local_worker_count": 1, "test_case_count": 20, "baseline_fold_count": 1}
    execution = ExecutionConfig(device="cpu", folds=[0], with_report=True, **counts)
    for seconds, expected_axes in ((200, ()), (20_000, (0, 1, 2))):
        budget = TrainingBudget(estimator, execution, 10, budget=seconds, elapsed_seconds=0)
        budget.check_is_affordable(configuration := budget.resolve_recipe("fast", Recipe()), Recipe())
        assert get_recipe(configuration).mirror_axes == expected_axes
