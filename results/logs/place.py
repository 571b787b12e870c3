"""Where a run failed: the stage and the work, from all the lines of one error."""

import re
from collections.abc import Sequence
from itertools import pairwise

from ...protocols.vocabulary import Reason, Stage
from .classify import is_exception
from .frames import inner_work, outer_stage
from .log_rule import Finding, Weight, Work

_SCORING_STAGES: dict[Work | None, Stage] = {
    Work.LOGITS: Stage.ACTOR_LOGPROB,
    Work.REWARD_MODEL: Stage.REWARD,
}
_NCCL_DETAIL = re.compile(r"\bnccl\w+Error: ")
_RELAYS = re.compile(r"Caught \w+ in ")  # torch prints the worker's own traceback below it


def place_of(cause: Finding, findings: Sequence[Finding]) -> tuple[Stage | None, Work | None]:
    parts = parts_of(cause, findings)
    stage, work = outer_stage(*(part.stage for part in parts)), None
    for part in parts:
        work = inner_work(work, part.work)
    if stage == Stage.ROLLOUT:  # TRL scores its completions in the call that generates them
        stage = _SCORING_STAGES.get(work, stage)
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
    for earlier, following in reversed(list(pairwise(findings[: at + 1]))):
        is_rays_header = following is cause and earlier.rule.weight is Weight.ECHO
        # A logger marks only the first line of a message with its process.
        is_unmarked = following is parts[0] and not following.source
        is_same_process = earlier.source == parts[0].source or is_unmarked
        if is_rays_header or (is_same_process and _are_one_error(earlier, parts[0])):
            parts.insert(0, earlier)
        elif is_same_process:
            break
    if any(part.stage for part in parts):
        return parts
    # A warning from NCCL or Ray has no traceback; the exception that it leads to has.
    later = findings[at + 1 :]
    return [*next(([f] for f in later if f.stage or (f.work and not cause.raised_at)), []), *parts]


def _are_one_error(earlier: Finding, later: Finding) -> bool:
    """Whether the later finding continues the message of the earlier one."""
    if later.header or earlier.rule.weight is Weight.CAUSE:
        return False
    if earlier.rule.weight is Weight.ECHO or _RELAYS.search(earlier.line):
        return True
    is_detail = later.rule.weight is Weight.ECHO or _NCCL_DETAIL.search(later.line)
    return not later.raised_at and bool(is_detail or not is_exception(later.line))
