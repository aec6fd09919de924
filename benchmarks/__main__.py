"""Runs the named benchmarks, or `end_to_end`. `python -m benchmarks NAME --help` lists a benchmark's options."""

import ast
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from benchmarks.common.harness import Harness

DEFAULT_BENCHMARK = "end_to_end"
ROOT_DIRECTORY = Path(__file__).parent


def discover_benchmarks() -> dict[str, str]:
    """Return the summary of each module that defines `run_benchmark`, without importing it or its optional peers."""
    summaries = {}
    for path in sorted(ROOT_DIRECTORY.rglob("*.py")):
        tree = ast.parse(path.read_text("utf-8"))
        if any(isinstance(node, ast.FunctionDef) and node.name == "run_benchmark" for node in tree.body):
            name = ".".join(path.relative_to(ROOT_DIRECTORY).with_suffix("").parts)
            summaries[name] = (ast.get_docstring(tree) or "").partition("\n")[0]
    return summaries


def create_parser(name: str, description: str | None) -> ArgumentParser:
    parser = ArgumentParser(
        f"python -m benchmarks {name}",
        description=description,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--results", type=Path, metavar="DIR", help="append raw results to DIR/NAME.jsonl, and resume")
    return parser


def load_benchmark(name: str, arguments: Sequence[str]) -> tuple[ModuleType, Namespace]:
    module = import_module(f"benchmarks.{name}")
    parser = create_parser(name, module.__doc__)
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    return module, parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> None:
    summaries = discover_benchmarks()
    names = list(takewhile(summaries.__contains__, arguments))
    if not names and arguments:
        listing = "\n".join(f"  {name:30} {summary}" for name, summary in summaries.items())
        parser = create_parser("[NAME ...]", f"{__doc__}\n\n{listing}")
        if not arguments[0].startswith("-"):
            parser.error(f"unknown benchmark '{arguments[0]}'. Choose from:\n{listing}")
        if arguments[0] in ("-h", "--help", "--list"):
            parser.print_help()
            return
    # Every benchmark's options are validated before the first one runs.
    benchmarks = {name: load_benchmark(name, arguments[len(names) :]) for name in names or [DEFAULT_BENCHMARK]}
    for name, (module, options) in benchmarks.items():
        module.run_benchmark(options, Harness(options.results and options.results / f"{name}.jsonl"))


if __name__ == "__main__":
    main(sys.argv[1:])
