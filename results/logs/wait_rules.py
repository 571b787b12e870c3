"""The rules for a run that waits for something. Patterns see every digit as 0."""

from functools import partial

from ...protocols.vocabulary import Reason, Stage
from .log_rule import LogRule, Weight

_wait = partial(LogRule, weight=Weight.WAIT, fatal=False, at_any_level=True)
_at_start = partial(_wait, stage=Stage.INITIALIZING)

# Unlike the other waits, this one does not end by itself on a cluster of a fixed size.
UNSCHEDULABLE = _at_start(
    Reason.CONFIGURATION,
    pattern=r"No available node types can fulfill|tasks with infeasible resource requests",
    cause="ray_resources",
)
WAIT_RULES = (
    UNSCHEDULABLE,
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"cannot be scheduled right now|Waiting for register center actor"
        r"|[Ww]aiting for (?:\w+ ){0,3}placement group",
        cause="ray_resources",
    ),
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"srun: Job \d+ step creation (?:temporarily|still) disabled",
        cause="srun_step_pending",
    ),
    _at_start(
        Reason.COMMUNICATION,
        pattern=r"Failed to connect to GCS at address|Unable to connect to GCS"
        r"|waiting for GCS to become available",
        cause="ray_head_unreachable",
    ),
    _at_start(
        Reason.COMMUNICATION,
        pattern=r"Waiting in store based barrier|client socket has (?:failed to connect|timed out)"
        r"|Waiting for \d+ local, \d+ remote core engine proc\(s\) to connect",
        cause="ranks_missing",
    ),
    # Also as job scripts word their own loops.
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"Server is not up yet|(?i:waiting for (?:the )?(?:vllm|sglang|rollout)? ?server)",
        cause="server_did_not_start",
        unless=r"(?i)shut ?down|\b(?:stop|exit|terminate)\b",
    ),
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"(?i:waiting for .{0,30}\b(?:nodes?|workers?)\b.{0,30}\b(?:join|connect)"
        r"|waiting for (?:all |\d+ |more )+(?:ray )?nodes)",
        cause="nodes_missing",
    ),
    _wait(
        Reason.TIMEOUT,
        pattern=r"No available shared memory broadcast block found",
        cause="engine_stalled",
    ),
)
