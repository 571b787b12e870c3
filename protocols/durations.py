"""Read the time limit that a user gives a search."""

import re
from fractions import Fraction

LEAST_MINUTES, MOST_MINUTES = 1, 7 * 24 * 60

_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"
_UNITS = ("d|days?", "h|hrs?|hours?", "m|mins?|minutes?", "s|secs?|seconds?")
_WITH_UNITS = re.compile("".join(rf"(?:{_NUMBER} ?(?:{unit}) ?)?" for unit in _UNITS), re.ASCII)
_AS_IN_SLURM = re.compile(r"(?:(\d{1,20})-)?(\d{1,20}):([0-5]?\d):([0-5]?\d)", re.ASCII)
_UNIT_SECONDS = (86400, 3600, 60, 1)


def whole_minutes(text: str) -> int:
    """Read `90m`, `1h30m`, `1.5h` or `01:30:00`. A bare number is minutes, as in Slurm.

    It rounds down, since this is a deadline. Raises ValueError, with the fix.
    """
    plain = text.strip().lower()
    if re.fullmatch(_NUMBER, plain, re.ASCII):
        plain += "m"
    # `1:30` is refused, because Slurm would read it as 90 seconds, and most people as 90 minutes.
    found = _WITH_UNITS.fullmatch(plain) or _AS_IN_SLURM.fullmatch(plain)
    if not plain or not found:
        raise ValueError(f"{text!r} is not a duration; write it as 90m, 2h, 1h30m or 01:30:00")
    parts = zip(found.groups(), _UNIT_SECONDS, strict=True)
    minutes = int(sum(Fraction(count or 0) * seconds for count, seconds in parts) / 60)
    if minutes < LEAST_MINUTES:
        raise ValueError(f"{text!r} leaves no time for a run; give at least 1m")
    if minutes > MOST_MINUTES:
        raise ValueError(f"{text!r} is over a week; give at most 168h")
    return minutes
