"""The result of a run on several nodes, from what each node's own evidence gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from ...protocols.vocabulary import Label, Reason
from ..store.records import RunResult
from .outcome import label_rank

# One of these on any node makes the run unresolved, even if another node ran out of memory.
_DOUBTS = (
    *(Reason.CONTAMINATED, Reason.WRONG_SETTINGS, Reason.WRONG_GPU, Reason.PIN_CHANGED),
    *(Reason.CLEANUP_FAILED, Reason.HOST_MEMORY, Reason.DISK),
)


class Judgement(TypedDict):
    """A label with its grounds: the part of a result that one node decides for the whole run."""

    state: str
    reason: str
    detail: str
    diagnosis: dict[str, Any] | None


class NodeResult(NamedTuple):
    """One node of a run."""

    name: str
    result: RunResult
    measurement: Judgement  # supposing that its command had ended well; this tests its samples
    as_failure: Judgement  # supposing that it had run out of memory; this tests such a label
    was_released: bool  # rlvram ended it, because of what happened on another node
    only_serves: bool  # it runs workers, so its exit says nothing of the training


def combined_result(nodes: Sequence[NodeResult], missing: Sequence[str]) -> RunResult:
    """Merge the nodes' results. The first node is the head, whose steps and speed are the run's."""
    results, head = [node.result for node in nodes], nodes[0]
    name, deciding = _deciding(nodes)
    combined = head.result.copy()
    combined["state"], combined["reason"] = deciding["state"], deciding["reason"]
    combined["detail"] = deciding["detail"] and f"{name}: {deciding['detail']}"
    combined["diagnosis"] = deciding["diagnosis"]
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
    combined["peak_mib"] = peak if completed else None
    combined["partial_peak_mib"] = None if completed else peak
    combined["longest_gap_ms"] = max(gaps, default=None)
    combined["devices"] = [{**d, "node": n.name} for n in nodes for d in n.result["devices"]]
    combined["stages"] = {s: max(each["stages"].get(s, 0) for each in results) for s in stages}
    combined["host_peak_mib"] = _largest([each["host_peak_mib"] for each in results])
    peers_notes = [f"{node.name}: {note}" for node in nodes[1:] for note in node.result["notes"]]
    combined["notes"] = [*head.result["notes"], *peers_notes]
    if completed:
        return combined
    failed = (n.result.get("failed_stage") for n in sorted(nodes, key=lambda n: n.name != name))
    combined["failed_stage"] = next(filter(None, failed), None)
    return without_speed(combined)


def without_speed(result: RunResult) -> RunResult:
    """The result of a run that did not complete, whose steps are no measure of its speed."""
    bare = result.copy()
    bare["tokens_per_second"] = bare["step_seconds"] = None
    bare["step_speeds"] = bare["stage_seconds"] = None
    return bare


def _deciding(nodes: Sequence[NodeResult]) -> tuple[str, Judgement]:
    """The name and judgement of the node that decides the run's label."""
    for node in nodes:
        for result in (node.result, node.measurement):
            if result["reason"] in _DOUBTS and not (node.only_serves and result is node.result):
                return node.name, result
    has_trained = nodes[0].result["reason"] == Reason.COMPLETED

    def result_of(node: NodeResult) -> Judgement:
        return node.measurement if node.only_serves and has_trained else node.result

    for node in nodes:
        if result_of(node)["state"] == Label.MEMORY_FAILURE:
            in_doubt = (each for each in nodes if each.as_failure["state"] == Label.UNRESOLVED)
            if other := next(in_doubt, None):
                return other.name, other.as_failure
            return node.name, result_of(node)
    # A tie goes to the first node, but a node that rlvram ended cannot be the cause.
    worst = max(nodes, key=lambda n: (label_rank(result_of(n)["state"]), not n.was_released))
    return worst.name, result_of(worst)


def _largest(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
