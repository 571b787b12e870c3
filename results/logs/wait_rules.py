"""The rules for a run that waits for something. Patterns see every digit as 0."""

from functools import partial

from ...protocols.vocabulary import Reason, Stage
from . import advice
from .log_rule import LogRule, Weight

_wait = partial(LogRule, weight=Weight.WAIT, fatal=False, at_any_level=True)
_at_start = partial(_wait, stage=Stage.INITIALIZING)

# Unlike the other waits, this one does not end by itself on a cluster of a fixed size.
UNSCHEDULABLE = _at_start(
    Reason.CONFIGURATION,
    pattern=r"No available node types can fulfill|tasks with infeasible resource requests",
    advice=advice.RAY_RESOURCES,
)
WAIT_RULES = (
    UNSCHEDULABLE,
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"cannot be scheduled right now|Waiting for register center actor"
        r"|[Ww]aiting for (?:\w+ ){0,3}placement group",
        advice=advice.RAY_RESOURCES,
    ),
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"srun: Job \d+ step creation (?:temporarily|still) disabled",
        advice=advice.STEP_PENDING,
    ),
    _at_start(
        Reason.COMMUNICATION,
        pattern=r"Failed to connect to GCS at address|Unable to connect to GCS"
        r"|waiting for GCS to become available",
        advice=advice.RAY_HEAD,
    ),
    _at_start(
        Reason.COMMUNICATION,
        pattern=r"Waiting in store based barrier|client socket has (?:failed to connect|timed out)"
        r"|Waiting for \d+ local, \d+ remote core engine proc\(s\) to connect",
        advice=advice.RANKS_MISSING,
    ),
    # Also as job scripts word their own loops.
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"Server is not up yet|(?i:waiting for (?:the )?(?:vllm|sglang|rollout)? ?server)",
        advice=advice.NO_SERVER,
        unless=r"(?i)shut ?down|\b(?:stop|exit|terminate)\b",
    ),
    _at_start(
        Reason.CONFIGURATION,
        pattern=r"(?i:waiting for .{0,30}\b(?:nodes?|workers?)\b.{0,30}\b(?:join|connect)"
        r"|waiting for (?:all |\d+ |more )+(?:ray )?nodes)",
        advice=advice.NODES_MISSING,
    ),
    _wait(
        Reason.TIMEOUT,
        pattern=r"No available shared memory broadcast block found",
        advice=advice.ENGINE_STALLED,
    ),
)
