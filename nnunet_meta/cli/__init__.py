"""The `nnunet-meta` command. It only parses: a subcommand's handler is imported when that subcommand is selected."""

import gc
import sys
from argparse import Action, ArgumentParser
from collections.abc import Sequence

from nnunet_meta.cli import convert, enhance, ensemble, evaluate, lesions, predict, search, survival
from nnunet_meta.cli.common import CommandParser
from nnunet_meta.cli.interrupt import INTERRUPTED_EXIT_CODE, print_stop_message, start_interrupt_watchdog
from nnunet_meta.exceptions import UserError, describe_memory_error
from nnunet_meta.utils.interpreter import record_command_start, skip_gc_at_exit

# Imports and DICOM headers create many live objects, which Python's default of 2,000 would traverse often.
GC_THRESHOLD = 30_000


@record_command_start()
def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        skip_gc_at_exit()
        start_interrupt_watchdog()
        gc.set_threshold(GC_THRESHOLD)
    try:
        parsed = vars(build_parser().parse_args(arguments))
        handler = parsed.pop("handler")
        handler.run({name: value for name, value in parsed.items() if name not in ("command", "action")})
    except KeyboardInterrupt as interrupt:
        print_stop_message(str(interrupt))
        sys.exit(INTERRUPTED_EXIT_CODE)
    except MemoryError as error:
        raise UserError(f"{describe_memory_error(error)} Allow more memory, and run the same command again.") from None
    except OSError as error:
        raise UserError(f"{error}. Fix that and run the same command again.") from None


def build_parser() -> CommandParser:
    parser = CommandParser(
        prog="nnunet-meta",
        description="Tunes nnU-Net v2 within a time budget, and compares the result with nnU-Net's default recipe.",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version")
    subcommands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (convert, search, predict, ensemble, evaluate, lesions, survival, enhance):
        module.add_commands(subcommands)
    return parser


class _VersionAction(Action):
    def __call__(self, parser: ArgumentParser, *_: object, **__: object) -> None:
        # Imported here, as it would slow the start of every command.
        from importlib.metadata import version

        print(version("nnunet-meta"))
        parser.exit()
