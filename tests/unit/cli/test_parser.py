"""The parsers, the commands' signatures and the option models agree."""

import inspect
import re
from importlib.metadata import entry_points
from inspect import Parameter, signature
from pkgutil import resolve_name

import pytest

from docs.make_reference import iterate_commands
from nnunet_meta.cli import build_parser, main
from nnunet_meta.commands.contest import contest
from nnunet_meta.commands.plan import plan
from nnunet_meta.commands.run import run
from nnunet_meta.commands.search import search
from nnunet_meta.options import PlanOptions, RunOptions, SearchOptions, SlurmOptions
from nnunet_meta.samplers import SAMPLERS

COMMAND_NAMES = [name for name, _ in iterate_commands(build_parser())]
PYTHON_ONLY_PARAMETERS = {"evaluate": {"spacing"}}


def get_help_texts(command_name):
    """By parameter name."""
    parser = dict(iterate_commands(build_parser()))[command_name]
    parser.resolve_help_texts()
    return {action.dest: action.help for action in parser._actions if action.dest not in ("help", "json", "markup")}


@pytest.mark.parametrize("command_name", COMMAND_NAMES)
def test_parser_has_one_argument_per_parameter(command_name):
    parser = dict(iterate_commands(build_parser()))[command_name]
    parameters = {name for name, it in parser.get_parameters().items() if it.kind is not Parameter.VAR_KEYWORD}
    parameters -= PYTHON_ONLY_PARAMETERS.get(command_name, set())
    assert get_help_texts(command_name).keys() == parameters
    formatter = parser.get_default("handler").formatter
    assert formatter is None or callable(resolve_name(formatter))


@pytest.mark.parametrize("command_name", COMMAND_NAMES)
def test_help_text_restates_no_numeric_default(command_name):
    parser = dict(iterate_commands(build_parser()))[command_name]
    parser.add_table_arguments()
    assert not [action.help for action in parser._actions if re.search(r"default: [\d.]+\b", action.help)]


@pytest.mark.parametrize(
    ("command_name", "parameter_name", "expected"),
    [
        ("run", "name", "(default: MetaPlans)"),
        ("run", "cores", "(default: 4 with a GPU"),
        ("predict", "step_size", "(default: 0.5)"),
        ("fuse learn", "trials", "(default: 100)"),
        ("compare", "metrics", "(default: dice)"),
        ("convert", "test_fraction", "(default: 0.2,"),
        ("convert", "agreement", "(default: 0.5)"),
    ],
)
def test_help_shows_default(command_name, parameter_name, expected):
    assert expected in get_help_texts(command_name)[parameter_name]


def test_help_follows_changed_signature(monkeypatch, capsys):
    monkeypatch.setitem(inspect.unwrap(run).__kwdefaults__, "seed", 17)
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    assert "random seed (default: 17)" in capsys.readouterr().out


def test_help_lists_every_sampler_and_converter():
    assert set(re.split(r", | or ", get_help_texts("search")["sampler"])) == SAMPLERS.keys()
    converters = entry_points(group="nnunet_meta.converters")
    built_in_names = {converter.name for converter in converters if converter.module.startswith("nnunet_meta.")}
    assert set(re.split(r", | or ", get_help_texts("convert")["kind"])) == built_in_names


@pytest.mark.parametrize(
    ("function", "models"),
    [(plan, [PlanOptions]), (search, [SearchOptions, SlurmOptions]), (run, [RunOptions, SlurmOptions])],
)
def test_signature_has_every_field_of_its_option_models(function, models):
    field_names = {name for model in models for name in model.model_fields}
    assert signature(function).parameters.keys() == field_names | {"dataset", "configuration"}


@pytest.mark.parametrize("function", [plan, search, run, contest])
def test_signature_defaults_equal_option_model_defaults(function):
    defaults = {name: parameter.default for name, parameter in signature(function).parameters.items()}
    assert RunOptions.from_arguments(defaults, "test").model_dump() == RunOptions().model_dump()
