"""Bash's patterns, as `case`, [[ ]] and ${NAME#PATTERN} use them."""

import fnmatch
import re

from ..shell import Shell
from ..unknown import Truth, mark_in

_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\n\r\f\v",
    "upper": "A-Z",
}
_ELEMENT = re.compile(r"\\.|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^\]\\]){0,200}\]|.", re.DOTALL)


def with_ranges(text: str) -> str:
    """Replace character classes such as [:digit:] by ranges."""
    return re.sub(r"\[:(\w+):\]", lambda found: _CLASSES.get(found[1], found[0]), text)


def compiled(shell: Shell, pattern: str) -> re.Pattern[str] | str:
    """Compile a glob pattern, or give a mark if it is unknown or uses unsupported syntax."""
    elements = _ELEMENT.findall(with_ranges(pattern[:1000]))
    is_unsupported = "(" in elements or len(pattern) > 1000 or "nocasematch" in shell.state.options
    is_unsupported |= any(each[0] == "[" and re.search(r"\\|\[:", each) for each in elements)
    if mark_in(pattern) or is_unsupported:
        return mark_in(pattern) or shell.depends_on_command([pattern], "the pattern")
    return re.compile(fnmatch.translate("".join(map(_for_fnmatch, elements))))


def _for_fnmatch(element: str) -> str:
    if element[0] == "\\":
        return f"[{element[-1]}]" if element[-1] in "*?[" else element[-1]
    return re.sub(r"\A\[\^", "[!", element)


def matches(shell: Shell, text: str, pattern: str) -> Truth:
    if pattern == "*":
        return True
    regex = compiled(shell, pattern)
    if isinstance(regex, str):
        return mark_in(regex, text)
    return mark_in(text) or bool(regex.match(text))


def trimmed(shell: Shell, text: str, regex: re.Pattern[str], operator: str) -> str:
    """${NAME#PATTERN}, and the same with ##, % and %%."""
    shell.spend(len(text) / 50 + len(text) ** 2 / 50_000)
    cuts = range(len(text) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        if operator[0] == "#" and regex.match(text, 0, cut):
            return text[cut:]
        if operator[0] == "%" and regex.match(text, cut):
            return text[:cut]
    return text


def replaced(shell: Shell, text: str, regex: re.Pattern[str], operator: str, new: str) -> str:
    """${NAME/PATTERN/NEW}, and the same with //, /# and /%."""
    shell.spend(len(text) ** 2 / 1000, len(text) * len(new))
    result, start = "", 0
    last_start = len(text) if not text or operator == "/%" else len(text) - 1
    while start <= last_start:
        ends = [len(text)] if operator == "/%" else range(len(text), start - 1, -1)
        end = next((end for end in ends if regex.match(text, start, end)), None)
        if end is not None and (operator != "//" or end == len(text)):
            return result + new + text[end:]
        if operator == "/#":
            break
        result += new if end else text[start : start + 1]
        start = max(end or 0, start + 1)
    return result + text[start:]
