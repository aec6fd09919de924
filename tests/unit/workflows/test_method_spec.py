import pytest

from nnunet_meta import UserError
from nnunet_meta.commands.contest import contest
from nnunet_meta.options import RunOptions
from nnunet_meta.workflows.method_spec import MethodSpec, parse_method_specs


def test_parse_method_specs_defaults_to_all_methods_each_followed_by_its_ablations():
    texts = [spec.text for spec in parse_method_specs([], ablations=True)]
    assert texts[0] == "auto"
    assert len([text for text in texts if ":" not in text]) == 6
    assert texts[-3:] == ["pso-ga-unet", "pso-ga-unet:sampler=pso", "pso-ga-unet:sampler=ga"]


def test_parse_method_specs_drops_duplicates():
    assert len(parse_method_specs(["Auto", "auto"], ablations=True)) == 1


def test_ablation_keeps_overrides_of_its_method():
    specs = parse_method_specs(["ftra-unet:batch_size=2:trials=3", "doghnn:branches=resnet"], ablations=True)
    assert [spec.method for spec in specs] == ["ftra-unet"] * 3 + ["doghnn"]
    options = specs[2].build_options(RunOptions(name="A", trials=9))
    assert (options.trials, options.sampler) == (3, "random")
    assert options.set == {"batch_size": 2, "tuning": "none"}


def test_build_options_keeps_shared_options():
    shared = RunOptions(name="A", budget="1h", trials=9, set={"lr": 0.1, "filters": 8})
    options = MethodSpec.parse("auto:filters=4").build_options(shared)
    assert (options.name, options.budget, options.trials) == ("A-auto-filters-4", 3600, 9)
    assert options.set == {"lr": 0.1, "filters": 4}


@pytest.mark.parametrize(
    ("methods", "budget", "message"),
    [(["auto"], None, "--budget"), (["unet"], "1h", "unet"), (["auto:lr"], "1h", "has no value")],
)
def test_contest_rejects_invalid_arguments_before_reading_dataset(nnunet_root, methods, budget, message):
    with pytest.raises(UserError, match=message):
        contest(1, methods, budget=budget)
    assert not list(nnunet_root.iterdir())


def test_contest_rejects_option_of_run():
    with pytest.raises(TypeError, match="unexpected keyword argument 'nested'"):
        contest(1, ["auto"], budget="1h", nested=True)
