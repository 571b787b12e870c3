"""Quote the exception behind a failure, with the place where it was raised."""

import re
from collections.abc import Sequence

from ...protocols.secrets import hidden
from .classify import is_exception, message_of, printable, source_of
from .log_rule import Finding, Weight

_MAX_MESSAGE_CHARACTERS = 300
_PLACE = re.compile(r'File "([^"]{1,300})", line (\d{1,9})(?:,? in (\S{1,100}))?')
_LISTED = re.compile(rb"(?:\S{0,9}\([^()]{0,120}\)\S{0,9} |\[rank\d+\]: )?(?:\t|  |- )")


def detail_of(finding: Finding, raw: bytes) -> str:
    """The next line, if it is the first item of a list in the finding's message."""
    line = printable(raw)
    if source_of(line) != finding.source or not _LISTED.match(raw):
        return ""
    item = message_of(line)
    source = f"{finding.source}:" if finding.source.startswith("[") else finding.source
    return item and f"{source} - {item}".strip()


def quoted(finding: Finding) -> str:
    whole = " ".join(map(message_of, (finding.line, *finding.detail)))
    message = hidden(whole)  # before it is cut, which could split a secret
    if len(message) > _MAX_MESSAGE_CHARACTERS:
        message = f"{message[:_MAX_MESSAGE_CHARACTERS]}..."
    if not (place := _PLACE.search(finding.raised_at)):
        return f"`{message}`"
    function = f", in {place[3]}" if place[3] else ""
    return f"`{message}`, raised at {place[1]}, line {place[2]}{function}"


def first_of_chain(previous: Finding | None) -> str:
    """Quote the first exception of the chain that `previous` is in, but not Ray's wrapper."""
    if not previous:
        return ""
    return previous.origin or ("" if previous.rule.weight is Weight.ECHO else quoted(previous))


def describe(cause: Finding, findings: Sequence[Finding]) -> str:
    """A sentence that quotes a failure's root exception, or "" if the log shows none."""
    if cause.rule.by_scheduler:
        return ""
    if cause.rule.weight in (Weight.DEATH, Weight.ECHO):
        raised = [f for f in findings if f.rule.weight is Weight.EXCEPTION]
        if raised:
            return f"The log's last exception is {_with_origin(raised[-1])}."
    if cause.rule.weight is not Weight.EXCEPTION and not (
        cause.raised_at and is_exception(cause.line)
    ):
        return ""
    if cause.origin or cause.rule.weight not in (Weight.DEATH, Weight.ECHO):
        return f"The root exception is {_with_origin(cause)}."
    return f"It was reported as {quoted(cause)}."


def _with_origin(finding: Finding) -> str:
    if not finding.origin:
        return quoted(finding)
    return f"{hidden(finding.origin)}. It led to {quoted(finding)}"
