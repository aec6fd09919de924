"""The parser of a subcommand, and the arguments that several subcommands share."""

import json
import re
from argparse import SUPPRESS, ArgumentParser, _ActionsContainer, _SubParsersAction
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter, signature
from operator import methodcaller
from pkgutil import resolve_name
from typing import Any

type Subcommands = _SubParsersAction[CommandParser]
type Argument = Callable[[_ActionsContainer], object]

MULTIPLE: dict[str, Any] = {"nargs": "+", "action": "extend"}
_CONSTANT_REFERENCE = re.compile(r"\{(nnunet_meta[\w.]*:\w+)\}")


@dataclass(frozen=True)
class Handler:
    """The function behind a subcommand and the formatter of its result, as `module:name` so that they load lazily."""

    function: str
    formatter: str | None = None

    def run(self, arguments: dict[str, Any]) -> None:
        as_json = arguments.pop("json", False)
        format_options = {"markup": arguments.pop("markup")} if "markup" in arguments else {}
        result = resolve_name(self.function)(**arguments)
        if self.formatter:
            print(json.dumps(result, indent=2) if as_json else resolve_name(self.formatter)(result, **format_options))


class CommandParser(ArgumentParser):
    """Holds no defaults: an absent option is not passed, and `--help` reads its default from the handler's signature.

    For a default that is resolved at run time, a help text can refer to a constant as `{module:NAME}`.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(argument_default=SUPPRESS, allow_abbrev=False, **settings)
        self.argument_table: Mapping[str, Argument] = {}
        """By parameter name. The parser takes those entries that the handler has a parameter for."""

    def get_parameters(self) -> Mapping[str, Parameter]:
        handler = self.get_default("handler")
        return signature(resolve_name(handler.function)).parameters if handler else {}

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.add_table_arguments()
        return super().parse_known_args(args, namespace)

    def format_help(self) -> str:
        self.resolve_help_texts()
        return super().format_help()

    def resolve_help_texts(self) -> None:
        self.add_table_arguments()
        defaults = {name: value.default for name, value in self.get_parameters().items()}
        for action in self._actions:
            if action.help:
                action.help = _CONSTANT_REFERENCE.sub(lambda match: str(resolve_name(match[1])), action.help)
                default = defaults.get(action.dest)
                if action.nargs != 0 and default not in (None, (), Parameter.empty):
                    suffix = f" (default: {' '.join(default) if isinstance(default, tuple) else default})"
                    action.help = action.help.removesuffix(suffix) + suffix

    def add_table_arguments(self) -> None:
        # Deferred until the subcommand is selected, as it imports the handler.
        table, self.argument_table = self.argument_table, {}
        for name in self.get_parameters() if table else ():
            table[name](self)


def add_command(
    subcommands: Subcommands, name: str, summary: str, function: str, formatter: str | None = None
) -> CommandParser:
    parser = subcommands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=Handler(function, formatter))
    return parser


def add_command_group(subcommands: Subcommands, name: str, summary: str) -> Subcommands:
    parser = subcommands.add_parser(name, help=summary, description=summary)
    return parser.add_subparsers(dest="action", required=True, metavar="ACTION")


def define_argument(*flags: str, **settings: Any) -> Argument:
    """Return a function that adds this argument to a parser."""
    return methodcaller("add_argument", *flags, **settings)


CONFIGURATION_HELP = "nnU-Net configuration (default: 3d_fullres if the plans have it, else 2d)"

add_dataset = define_argument("-d", dest="dataset", required=True, metavar="ID", help="dataset ID or name")
add_configuration = define_argument("-c", dest="configuration", metavar="CONFIG", help=CONFIGURATION_HELP)
add_name = define_argument("--name", "-p", help="plans identifier")
add_device = define_argument("--device", "-device", help="cuda, mps or cpu (default: the first available)")
add_seed = define_argument("--seed", type=int, metavar="N", help="random seed")
add_groups = define_argument(
    "--groups", metavar="G", help="case-to-patient mapping: a table, or a regular expression over case names"
)
add_storage = define_argument(
    "--storage", metavar="URL", help="postgresql://USER@HOST/DATABASE (default: the search's own storage)"
)
add_json = define_argument("--json", action="store_true", help="print only the result, as JSON")
