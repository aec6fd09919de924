"""Every function and class in the reference has explicit parameters, and documents each of them."""

import re
from importlib import import_module
from inspect import Parameter, getdoc, isclass, isfunction, signature

import pytest

from docs.make_reference import list_public_names

# These forward their options: to the function of an action, or to a converter, which may be a third party's.
FORWARDING_FUNCTIONS = {
    "nnunet_meta.commands.convert.convert",
    "nnunet_meta.commands.enhance.enhance",
    "nnunet_meta.commands.fuse.fuse",
    "nnunet_meta.commands.survival.survival",
}
PUBLIC_OBJECTS = {
    f"{module}.{name}": getattr(import_module(module), name)
    for module, names in list_public_names().items()
    for name in names
}
MODEL = PUBLIC_OBJECTS["nnunet_meta.inference.model.Model"]
FUNCTIONS = {name: value for name, value in PUBLIC_OBJECTS.items() if isfunction(value)}
FUNCTIONS |= {"Model.predict": MODEL.predict, "Model.probabilities": MODEL.probabilities}
CLASSES = {name: value for name, value in PUBLIC_OBJECTS.items() if isclass(value) and "__init__" in vars(value)}


def list_documented_arguments(docstring):
    """A dataclass documents its parameters as attributes."""
    section = re.search(r"^(?:Args|Attributes):\n((?: .*\n?)+)", docstring or "", re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", section[1], re.MULTILINE) if section else []


def list_parameters(function):
    return [parameter for name, parameter in signature(function).parameters.items() if name != "self"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_public_function_has_explicit_typed_parameters(name):
    parameters = list_parameters(FUNCTIONS[name])
    variadic = [it.name for it in parameters if it.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    assert not variadic or name in FORWARDING_FUNCTIONS
    assert not [parameter.name for parameter in parameters if parameter.annotation is Parameter.empty]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_public_function_documents_parameters_and_result(name):
    docstring = getdoc(FUNCTIONS[name])
    assert list_documented_arguments(docstring) == [parameter.name for parameter in list_parameters(FUNCTIONS[name])]
    assert "\nReturns:\n" in docstring
    assert "\nRaises:\n" in docstring or ".commands." not in name


@pytest.mark.parametrize("name", CLASSES)
def test_public_class_documents_constructor_parameters(name):
    expected = [parameter.name for parameter in list_parameters(CLASSES[name].__init__)]
    assert list_documented_arguments(getdoc(CLASSES[name])) == expected
