"""A smoke test: one real step in a short job, in a folder apart from the campaign."""

import json
import math

from ...protocols import timing
from ...protocols.configuration import Configuration
from ...protocols.errors import Problem
from ...protocols.planning.load import plan_from_content
from ...protocols.planning.plan import Plan
from ...protocols.schema import WHOLE_PLAN_KEYS
from ...protocols.vocabulary import Label, Reason
from ...results.audit.summary import Summary
from .checks import Check

_PAYLOAD_SECONDS = 900
_START_UP_SECONDS = 180


def smoke_plan(plan: Plan) -> Plan:
    """The configuration likeliest to fit, for one step, with a seed that the campaign lacks."""
    protocol = plan.protocol
    row = min(
        plan.configurations.values(),
        key=lambda r: (
            -r.gpu_count,
            r.vllm_gpu_memory_utilization or 1,
            r.actor_micro_batch or math.inf,
        ),
    )
    framework = protocol.framework
    known = {*Configuration.model_fields, *framework.own_columns}
    columns = None if framework.is_users_command else known
    payload = min(protocol.resource_cap.payload_timeout_seconds, _PAYLOAD_SECONDS)
    minutes = math.ceil((payload + timing.CLEANUP_RESERVE_SECONDS + _START_UP_SECONDS) / 60)
    seeds = protocol.evaluation_seeds
    document = protocol.model_dump(
        mode="json", by_alias=True, exclude_unset=True, exclude=WHOLE_PLAN_KEYS
    ) | {
        "group": f"{plan.name[:100]}_smoke",
        "parent_protocol_sha256": plan.protocol_sha256,
        "design": "single",
        "evaluation_seeds": [min(set(range(len(seeds) + 1)) - set(seeds))],
        "configurations": [
            row.model_dump(include=columns, exclude_none=True) | {"total_training_steps": 1}
        ],
        "resource_cap": {
            "wall_minutes_per_allocation": minutes,
            "payload_timeout_seconds": payload,
            "idle_timeout_seconds": min(protocol.resource_cap.idle_timeout_seconds, 60),
            "maximum_reserved_gpu_hours": math.ceil(protocol.allocation_gpus * minutes / 60),
        },
    }
    content = json.dumps(document, indent=2).encode()
    return plan_from_content(content, plan.path.with_suffix(".json"))


def smoke_check(summary: Summary) -> Check:
    [slot], folder = summary.slots, summary.campaign.folder
    if slot.reason == Reason.COMPLETED:
        done = f"{slot.configuration_id} did a step in {slot.seconds:.0f} s"
        return Check("smoke", "ok", f"{done}, at a peak of {slot.peak_mib:,.0f} MiB")
    if slot.state == Label.MEMORY_FAILURE:
        return Check("smoke", "warning", f"{slot.configuration_id} ran out of memory; see {folder}")
    log = folder / (f"{slot.folder}/log.txt" if slot.folder else "logs")
    fix = f"{slot.diagnosis['advice'] if slot.diagnosis else ''} See {log}".strip()
    problem = Problem("smoke", f"ended as {slot.reason}. {slot.detail}".strip(), fix)
    return Check("smoke", "failed", problem.cause, [problem])
