"""Where a run failed: the stage and the work, from all the lines of one error."""

import re
from collections.abc import Sequence

from ...protocols.vocabulary import Reason, Stage
from .classify import is_exception
from .frames import inner_work, outer_stage
from .log_rule import Finding, Weight, Work

_RELAYS = re.compile(r"Caught \w+ in ")  # torch prints the worker's own traceback below it


def place_of(cause: Finding, findings: Sequence[Finding]) -> tuple[Stage | None, Work | None]:
    parts = parts_of(cause, findings)
    stage, work = outer_stage(*(part.stage for part in parts)), None
    for part in parts:
        work = inner_work(work, part.work)
    if stage == Stage.ROLLOUT and work is Work.LOGITS:
        stage = Stage.ACTOR_LOGPROB  # TRL scores its completions in the call that generates them
    return cause.rule.stage or stage, work


def parts_of(cause: Finding, findings: Sequence[Finding]) -> list[Finding]:
    """The findings whose frames show where the cause arose, the outermost first."""
    if cause not in findings:
        return [cause]
    at = findings.index(cause)
    if cause.rule.by_scheduler:
        # Slurm reports a kill for memory after the processes have reported their loss.
        deaths = [f for f in findings[:at] if f.rule.weight is Weight.DEATH and f.frames]
        if cause.rule.kind == Reason.HOST_MEMORY and deaths:
            return parts_of(deaths[-1], findings)
        return [cause]
    parts = [cause]
    for earlier in reversed(findings[:at]):
        is_rays_header = earlier is findings[at - 1] and earlier.rule.weight is Weight.ECHO
        if is_rays_header or (earlier.source == cause.source and _goes_on_in(earlier, parts[0])):
            parts.insert(0, earlier)
        elif earlier.source == cause.source:
            break
    if any(part.stage for part in parts):
        return parts
    # A warning from NCCL or Ray has no traceback; the exception that it leads to has.
    later = findings[at + 1 :]
    return [*next(([f] for f in later if f.stage or (f.work and not cause.raised_at)), []), *parts]


def _goes_on_in(earlier: Finding, later: Finding) -> bool:
    """Whether both are lines of one error's message."""
    if later.header or earlier.rule.weight is Weight.CAUSE:
        return False
    if earlier.rule.weight is Weight.ECHO or _RELAYS.search(earlier.line):
        return True
    return not later.raised_at and (
        later.rule.weight is Weight.ECHO or not is_exception(later.line)
    )
