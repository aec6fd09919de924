"""The exception for invalid user input, and helpers for its messages."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches


class UserError(SystemExit, Exception):
    """An error that the user can fix. The message names the cause and the fix.

    As a `SystemExit`, it ends nnU-Net's own commands with the message and no traceback.
    As an `Exception`, it is caught by `except Exception`.
    """


def build_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> UserError:
    choices = sorted(valid_names)
    matches = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean '{matches[0]}'?" if matches else ""
    return UserError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(choices)}.")


def get_choice[Choice](kind: str, name: str, choices: Mapping[str, Choice]) -> Choice:
    if name not in choices:
        raise build_unknown_name_error(kind, name, choices)
    return choices[name]


def format_truncated_list(names: Iterable[str], limit: int = 5) -> str:
    sorted_names = sorted(names)
    suffix = f" and {len(sorted_names) - limit} more" if len(sorted_names) > limit else ""
    return ", ".join(sorted_names[:limit]) + suffix


def describe_memory_error(error: MemoryError) -> str:
    return f"Out of memory ({error})." if str(error) else "Out of memory."
