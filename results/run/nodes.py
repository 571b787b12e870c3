"""The result of a run on several nodes, from what each node's own evidence gives."""

from collections.abc import Sequence
from typing import NamedTuple

from ...protocols.vocabulary import Label, Reason
from ..store.records import RunResult
from .outcome import label_rank

# On any node, these put in doubt even a failure on another.
_DOUBTS = (
    *(Reason.CONTAMINATED, Reason.WRONG_SETTINGS, Reason.WRONG_GPU, Reason.PIN_CHANGED),
    *(Reason.CLEANUP_FAILED, Reason.HOST_MEMORY, Reason.DISK),
)


class NodeResult(NamedTuple):
    """One node of a run."""

    name: str
    result: RunResult
    measurement: RunResult  # the same, had its command ended well: are its samples sound?
    as_failure: RunResult  # the same, had it run out of memory: would that be believed?
    was_released: bool  # we ended it, for what had happened on another node
    only_serves: bool  # its command's ending says nothing of the training


def combined_result(nodes: Sequence[NodeResult], missing: Sequence[str]) -> RunResult:
    """`nodes` starts with the head, whose steps and speed are the run's."""
    results, head = [node.result for node in nodes], nodes[0]
    name, deciding = _deciding(nodes)
    combined = head.result.copy()
    combined.update(
        {
            "state": deciding["state"],
            "reason": deciding["reason"],
            "detail": deciding["detail"] and f"{name}: {deciding['detail']}",
            "diagnosis": deciding["diagnosis"],
        }
    )
    if missing:
        was_ended = head.result["reason"] == Reason.INTERRUPTED and not head.was_released
        reason = Reason.INTERRUPTED if was_ended else Reason.MISSING_NODE
        detail = f"{', '.join(missing)} left no complete evidence. See the job's output in logs/."
        combined.update({"state": Label.UNRESOLVED.value, "reason": reason.value, "detail": detail})
        combined["diagnosis"] = None
    peak = _largest([each["peak_mib"] or each["partial_peak_mib"] for each in results])
    completed = combined["reason"] == Reason.COMPLETED
    stages = dict.fromkeys(stage for each in results for stage in each["stages"])
    gaps = [each["longest_gap_ms"] for each in results if each["longest_gap_ms"] is not None]
    combined.update(
        {
            "peak_mib": peak if completed else None,
            "partial_peak_mib": None if completed else peak,
            "longest_gap_ms": max(gaps, default=None),
            "devices": [
                {**each, "node": node.name} for node in nodes for each in node.result["devices"]
            ],
            "stages": {
                name: max(each["stages"].get(name, 0) for each in results) for name in stages
            },
            "host_peak_mib": _largest([each["host_peak_mib"] for each in results]),
            "notes": [
                *head.result["notes"],
                *(f"{node.name}: {note}" for node in nodes[1:] for note in node.result["notes"]),
            ],
        }
    )
    if not completed:
        combined.update({"tokens_per_second": None, "step_seconds": None})
    return combined


def _deciding(nodes: Sequence[NodeResult]) -> tuple[str, RunResult]:
    """The node whose result is the run's."""
    for node in nodes:
        for result in (node.result, node.measurement):
            if result["reason"] in _DOUBTS and not (node.only_serves and result is node.result):
                return node.name, result
    has_trained = nodes[0].result["reason"] == Reason.COMPLETED

    def result_of(node: NodeResult) -> RunResult:
        return node.measurement if node.only_serves and has_trained else node.result

    for node in nodes:
        if result_of(node)["state"] == Label.MEMORY_FAILURE:
            in_doubt = (each for each in nodes if each.as_failure["state"] == Label.UNRESOLVED)
            if other := next(in_doubt, None):
                return other.name, other.as_failure
            return node.name, result_of(node)
    # Of equals the first; but a node that we ended is no cause.
    worst = max(nodes, key=lambda n: (label_rank(result_of(n)["state"]), not n.was_released))
    return worst.name, result_of(worst)


def _largest(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
