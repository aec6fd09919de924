import sys

from tests.helpers.paths import REPOSITORY
from tests.helpers.support import run_command

SCRIPT = """
import sys
from nnunet_meta.cli import build_parser

build_parser().format_help()
assert not {"numpy", "pydantic"} & sys.modules.keys(), "The top-level help imports a command"

from docs.make_reference import iterate_commands

for name, parser in iterate_commands(build_parser()):
    assert "--help" in parser.format_help()
    heavy_modules = {"torch", "matplotlib.figure", "pandas", "sklearn", "scipy.stats"} & sys.modules.keys()
    assert not heavy_modules, f"'{name} --help' imports {heavy_modules}"
    print(name)
"""


def test_help_imports_no_heavy_library():
    assert {"run", "fuse learn"} < set(run_command(sys.executable, "-c", SCRIPT, cwd=REPOSITORY).splitlines())
