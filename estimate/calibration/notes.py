"""The sentences that go with a prediction."""

import math
from collections.abc import Iterator, Sequence

from ...protocols.notes import MeasuredNote
from ..memory.case import Case
from ..memory.engine import EngineVolumes
from ..memory.host import host_memory_mib, host_request_mib
from ..memory.lengths import knows_prompts, knows_responses
from .constants import Observation
from .corrections import Shift
from .coverage import Departure

_NOTABLE_HOST_GIB = 64


def engine_notes(
    case: Case, engine: EngineVolumes, check_mib: float, lacking_mib: float
) -> Iterator[str]:
    if check_mib > case.capacity_mib:
        yield (
            f"vLLM should refuse to start: its budget of {engine.budget:,.0f} MiB is about "
            f"{check_mib - case.capacity_mib:,.0f} MiB more than is free."
        )
    if lacking_mib > 0:
        enough = case.row.vllm_gpu_memory_utilization * (1 + lacking_mib / engine.budget)
        fix = "Raise rollout_tp_size"
        if enough < 1:
            fix = f"Raise vllm_gpu_memory_utilization to {math.ceil(enough * 100) / 100} or more"
        name = "SGLang" if case.stack.engine == "sglang" else "vLLM"
        leaves = f"leaves {max(0, engine.kv_cache):,.0f}"
        if engine.kv_cache >= engine.kv_needed:
            leaves = f"may leave only {max(0, engine.kv_needed - lacking_mib):,.0f}"
        yield (
            f"{name}'s budget {leaves} MiB for the KV cache, and one "
            f"sequence needs {engine.kv_needed:,.0f} MiB. {fix}."
        )


def evidence_notes(
    departures: Sequence[Departure], measured: Sequence[Observation], shifts: Sequence[Shift]
) -> Iterator[str]:
    if departures:
        outside = "; ".join(each.what for each in departures)
        yield f"Outside what was measured, so the bound is wider: {outside}."
    if measured:
        results = (o.state + (f" at {o.peak_mib:,.0f} MiB" if o.peak_mib else "") for o in measured)
        yield MeasuredNote(f"These settings were measured: {', '.join(dict.fromkeys(results))}.")
    if own := [shift for shift in shifts if shift.from_own]:
        moved_mib = max((shift.estimate_mib for shift in own), key=abs)
        bound_mib = max((shift.upper_mib for shift in own), key=abs)
        yield (
            f"Your measurements moved its stages by up to {moved_mib:+,.0f} MiB, and their upper "
            f"bounds by up to {bound_mib:+,.0f} MiB."
        )


def settings_notes(case: Case) -> Iterator[str]:
    yield from case.stack.notes
    if (request_gib := host_request_mib(case) / 1024) > _NOTABLE_HOST_GIB:
        yield (
            f"Each node needs about {round(host_memory_mib(case) / 1024, -1):.0f} GiB of host "
            f"memory. Ask for {math.ceil(request_gib / 10) * 10} GiB, to cover what is offloaded."
        )
    if case.release_note:
        yield case.release_note
    if not (knows_prompts(case.row) and knows_responses(case.row)):
        yield (
            f"For the workload {case.row.workload_id!r}, real token lengths are unknown, so the "
            "estimate takes half of a cap, the upper bound all of it and the lower next to none. "
            "Give --prompt-tokens (or --data) and --response-tokens."
        )
