"""Writes reference.md from the parser, the recipe and the public modules: python docs/make_reference.py"""

from argparse import Action, HelpFormatter, _SubParsersAction
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from nnunet_meta.cli import build_parser
from nnunet_meta.cli.common import CommandParser
from nnunet_meta.recipe.schema import Recipe
from nnunet_meta.utils.filesystem import JsonDict

REFERENCE_PATH = Path(__file__).with_name("reference.md")
# In addition to each command's module.
PUBLIC_MODULES = [
    "search",
    "inference.model",
    "data.source",
    "recipe.network",
    "testing.contract",
    "training.trainer",
    "planner",
]
BOUND_NAMES = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}
TYPE_NAMES = {"integer": "an integer", "number": "a number", "string": "a name"}


def iterate_commands(parser: CommandParser, prefix: str = "") -> Iterator[tuple[str, CommandParser]]:
    """Yield each leaf parser with its full name, such as `fuse learn`."""
    subcommands = next((action.choices for action in parser._actions if isinstance(action, _SubParsersAction)), {})
    if not subcommands:
        yield prefix.strip(), parser
    for name, subparser in subcommands.items():
        yield from iterate_commands(subparser, f"{prefix} {name}")


def format_argument(action: Action) -> str:
    placeholders = HelpFormatter("")._format_args(action, action.dest.upper()) if action.nargs != 0 else ""
    cells = f"`{' '.join(filter(None, [', '.join(action.option_strings), placeholders]))}`", action.help or ""
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def format_command(name: str, parser: CommandParser) -> str:
    parser.resolve_help_texts()
    rows = [format_argument(action) for action in parser._actions if action.dest != "help"]
    summary = parser.description or ""
    heading = [f"## {name}", "", f"{summary[:1].upper()}{summary[1:]}.", ""]
    return "\n".join([*heading, "| argument | |", "|---|---|", *rows])


def describe_values(schema: JsonDict) -> str:
    if choices := schema.get("anyOf"):
        return "; or ".join(describe_values(choice) for choice in choices if choice.get("type") != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum", [schema.get("const")]))
    if "$ref" in schema:
        return f"a {schema['$ref'].rpartition('/')[2].lower()}"
    if schema["type"] == "array":
        return f"a list, each {describe_values(schema['items'])}"
    bounds = (f"{name} {schema[key]}" for key, name in BOUND_NAMES.items() if key in schema)
    return " ".join([TYPE_NAMES[schema["type"]], *bounds])


def list_public_names() -> dict[str, list[str]]:
    command_modules = dict.fromkeys(f"commands.{name.split()[0]}" for name, _ in iterate_commands(build_parser()))
    modules = ["nnunet_meta", *(f"nnunet_meta.{name}" for name in [*command_modules, *PUBLIC_MODULES])]
    return {module: import_module(module).__all__ for module in modules}


def build_reference() -> str:
    name_rows = [f"| `{module}` | `{'`, `'.join(names)}` |" for module, names in list_public_names().items()]
    properties = Recipe.model_json_schema()["properties"]
    key_rows = [f"| `{key}` | {describe_values(schema)} |" for key, schema in properties.items()]
    sections = [
        "# Reference",
        "`python docs/make_reference.py` writes this page from the code. [Commands](commands.md) has what they share.",
        *(format_command(*command) for command in iterate_commands(build_parser())),
        "## Recipe keys",
        "[Recipes](recipe.md) and [Preprocessing](preprocessing.md) give their meanings and defaults.",
        "\n".join(["| key | takes |", "|---|---|", *key_rows]),
        "## Python",
        "These names are the [public API](api.md), and ship with their types. Any other can change in a release.",
        "\n".join(["| module | `__all__` |", "|---|---|", *name_rows]),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(build_reference())
