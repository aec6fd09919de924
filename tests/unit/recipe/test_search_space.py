import optuna

from nnunet_meta.recipe.method import load_method
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.recipe.search_space import SearchSpace
from nnunet_meta.search.portfolio import list_default_candidates, list_long_training_candidates, read_portfolio
from nnunet_meta.testing.plans import build_synthetic_plans
from scripts.portfolio.selection import TRIALS_FILE, build_short_portfolio, read_trials

DEFAULT_SPACE = SearchSpace.from_table(load_method("auto").space, "auto")


def test_default_space_contains_main_keys_and_portfolio():
    main_keys = {"lr", "dropout", "filters", "pooling", "optimizer", "loss", "oversampling", "batch_size"}
    assert main_keys <= DEFAULT_SPACE.dimensions.keys()
    method, plans = load_method("auto"), build_synthetic_plans((64, 64)).configuration
    candidates = list_default_candidates(method, plans) + list_long_training_candidates(method, plans)
    assert all(DEFAULT_SPACE.filter_values(values) == values for values in candidates)


def test_portfolio_batch_size_decreases_with_patch_size():
    batches = [
        list_default_candidates(load_method("auto"), build_synthetic_plans(patch).configuration)[0]["batch_size"]
        for patch in [(16, 16), (64, 64), (512, 512), (64, 64, 64)]
    ]
    assert batches[0] == 32 > batches[1] > batches[2] == batches[3] == 2


def test_portfolio_equals_rebuild_from_stored_trials():
    rows = read_trials(TRIALS_FILE)
    assert read_portfolio()["short"] == build_short_portfolio(rows, {row["dataset"] for row in rows})
    single_dataset_portfolio = build_short_portfolio(rows, {"FBTS"})
    assert single_dataset_portfolio == build_short_portfolio(
        [row for row in rows if row["dataset"] == row["origin"] == "FBTS"], {"FBTS"}
    )


def test_suggest_samples_conditional_key_only_when_condition_holds():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    samples = [DEFAULT_SPACE.suggest(study.ask(), Recipe()) for _ in range(30)]
    assert {(sample["optimizer"] == "sgd", "momentum" in sample) for sample in samples} == {
        (True, True),
        (False, False),
    }
