"""Parsing and formatting of durations."""

import re

from nnunet_meta.exceptions import UserError

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_TERM_PATTERN = r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?)\s*"


def parse_duration(text: str) -> float:
    """Return the seconds in a text such as `20m`, `1.5h` or `1d12h`."""
    lowered = text.strip().lower()
    seconds = sum(float(count) * SECONDS_PER_UNIT[unit[0]] for count, unit in re.findall(_TERM_PATTERN, lowered))
    if not re.fullmatch(f"(?:{_TERM_PATTERN})+", lowered) or seconds <= 0:
        raise UserError(f"'{text}' is not a duration. Expected a number and a unit, e.g. 20m, 8h or 2d.")
    return seconds


def format_duration(seconds: float) -> str:
    """Return a text that `parse_duration` accepts."""
    minutes, remainder = divmod(round(max(seconds, 0)), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{remainder:02}s" if minutes else f"{remainder}s"
