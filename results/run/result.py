"""Work out a run's result from its evidence."""

import json
from dataclasses import asdict, dataclass, replace

from ...monitors.devices.base import is_host
from ...monitors.trace.coverage import Coverage
from ...monitors.trace.format import Finding
from ...monitors.trace.read import largest
from ...protocols.search.runs import Purpose
from ...protocols.trainers import first_reported, known_metrics
from ...protocols.vocabulary import Label, Reason, Stage
from ..logs.root_cause import Diagnosis
from ..store.records import RELEASED, DevicePeak, RunResult
from .cause import checked_against_head, diagnose_run
from .evidence import Evidence
from .forced_lengths import unforced_responses
from .gpu_use import contamination, gpu_notes, lack_of_use
from .nodes import Judgement, NodeResult, combined_result, without_speed
from .outcome import RULE_VERSION, RunFacts, run_outcome
from .proof import ProofRecord, read_proof_record
from .script_record import ScriptRecord, read_script_record
from .speed import run_speed, stage_seconds, step_speeds
from .unseen_stages import unseen_stage

_RELEASED_IN_WORDS = "It was ended along with the run's other nodes."
_RELEASED = (RELEASED, _RELEASED_IN_WORDS)  # release 5871471 stored the sentence, and not the code
_PROBED = "It tried settings inside one start-up, which gives no label."
_HIDDEN_GPU = (
    "A variable such as CUDA_VISIBLE_DEVICES hid that GPU from `measure`, so it was not sampled. "
    "Unset the variable, or set it for `measure` as the script does."
)


@dataclass(frozen=True)
class _Reading:
    """One node's evidence, with the facts that the outcome rule takes from it."""

    evidence: Evidence
    unpiped: Evidence  # a copy with the trainer's own exit code, which a pipe may have hidden
    facts: RunFacts
    diagnosis: Diagnosis | None
    coverage: Coverage
    flaw: str  # what is wrong with the trace, if anything
    script: ScriptRecord
    proof: ProofRecord


def run_result(evidence: Evidence) -> RunResult:
    if evidence.launch.get("purpose") != Purpose.PROBE:
        return _judged(evidence, is_probing=False)
    # A start-up that probes needs no steps. It tries many settings, so it shows nothing of one.
    launch = evidence.launch.copy()
    launch["rule"] = {**launch["rule"], "required_steps": 0}
    result = _judged(replace(evidence, launch=launch), is_probing=True)
    result["state"] = Label.UNRESOLVED.value
    if result["reason"] == Reason.COMPLETED:
        result["reason"], result["detail"] = Reason.PROBED.value, _PROBED
        result["peak_mib"], result["partial_peak_mib"] = None, result["peak_mib"]
    return without_speed(result)


def _judged(evidence: Evidence, is_probing: bool) -> RunResult:
    if not evidence.peers:
        return _result(_read(evidence, is_probing))
    readings = [(_read(node, is_probing), shift) for node, shift in evidence.nodes()]
    is_measure = evidence.launch["configuration_id"] is None  # a planned run must use every GPU
    any_used = is_measure and any(reading.facts.used_its_gpus for reading, _ in readings)
    nodes = [_node_result(evidence, reading, shift, any_used) for reading, shift in readings]
    unsampled = evidence.unsampled_nodes()
    missing = [name for name, peer in evidence.peers.items() if not peer or name in unsampled]
    result = combined_result(nodes, missing)
    if unsampled:
        result["detail"] = " ".join(f"{name}: {why}" for name, why in unsampled.items())
    return result


def _node_result(
    head: Evidence, reading: _Reading, shift_seconds: float, any_used: bool
) -> NodeResult:
    node = reading.evidence
    facts = replace(reading.facts, used_its_gpus=any_used or reading.facts.used_its_gpus)
    diagnosis = reading.diagnosis
    if node is not head and diagnosis and diagnosis.kind == Reason.GPU_MEMORY:
        diagnosis = checked_against_head(diagnosis, node, head, shift_seconds)
        required = head.launch["rule"]["required_steps"]  # only the head reports them
        facts = replace(
            facts,
            diagnosis=diagnosis.kind if diagnosis else Reason.NONE,
            required_steps=required,
            missing_steps=head.events.missing_steps(required),
            proof_cut_off=read_proof_record(head.folder, head.launch).was_cut_off,
        )
    was_released = node.ended["detail"] in _RELEASED
    if was_released and (facts.diagnosis == Reason.GPU_MEMORY or facts.host_memory_kill):
        facts = replace(facts, ended_by="hang")  # it had failed already, and not yet exited
    result = _result(replace(reading, facts=facts, diagnosis=diagnosis))
    if any_used and not reading.facts.used_its_gpus:
        result["notes"].append("The run showed no use of this node's GPUs.")

    def supposing(supposed: RunFacts) -> Judgement:
        state, reason = run_outcome(supposed)
        detail = _detail(replace(reading, diagnosis=None), reason)
        return Judgement(state=str(state), reason=str(reason), detail=detail, diagnosis=None)

    return NodeResult(
        name=node.launch["node"],
        result=result,
        measurement=supposing(facts.with_a_good_ending()),
        as_failure=supposing(facts.out_of_gpu_memory()),
        was_released=was_released,
        only_serves=node is not head and node.launch["only_serves"],
    )


def _read(evidence: Evidence, is_probing: bool) -> _Reading:
    launch, ended, trace = evidence.launch, evidence.ended, evidence.trace
    rule = launch["rule"]
    coverage = trace.coverage(ended["start_seconds"], ended["end_seconds"])
    flaw = coverage.flaw(launch["interval_ms"], rule["max_gap_ms"])
    flaw = flaw or unseen_stage(evidence, coverage)
    if is_probing and not coverage.damage:  # the workers measure each probe, so a gap loses nothing
        flaw = ""
    proof, peak_mib = read_proof_record(evidence.folder, launch), largest(trace.used_mib)
    script = read_script_record(evidence.folder, launch)
    script = replace(script, fault=script.fault or unforced_responses(evidence))
    unpiped = _with_trainers_exit_code(evidence, script)
    diagnosis = diagnose_run(unpiped)
    # verl's validation outlives an engine that runs out of memory, and only logs the error.
    lost_engine = diagnosis is not None and diagnosis.kind == Reason.GPU_MEMORY
    lost_engine &= proof.has_begun and evidence.events.last_stage == Stage.VALIDATION
    facts = RunFacts(
        peak_mib=None if peak_mib is None else max([peak_mib, *proof.peaks_mib.values()]),
        limit_mib=rule["limit_mib"],
        ended_by=ended["ended_by"],
        exit_code=unpiped.ended["exit_code"],
        wrong_settings=bool(script.fault),
        signalled=ended["ended_by"] == "exit" and bool(ended["detail"]),
        trainer_in_doubt="trainer_failure" in ended,
        required_steps=rule["required_steps"],
        missing_steps=evidence.events.missing_steps(rule["required_steps"]),
        proof_cut_off=proof.was_cut_off or lost_engine,
        failed_rollouts=evidence.events.has_failed_rollouts(),
        valid_trace=not flaw,
        damaged_trace=bool(coverage.damage),
        used_its_gpus=not lack_of_use(evidence),
        used_other_gpus=Finding.STRAY in evidence.findings,
        contaminated=bool(contamination(evidence)),
        pins_held=not ended.get("changed_pins"),
        cleaned_up=not ended["survivors"],
        disk_failed=bool(ended["write_error"]),
        host_memory_kill=ended["host_memory_kills"] > 0,
        diagnosis=diagnosis.kind if diagnosis else Reason.NONE,
        on_gpus=not is_host(launch["source"]),
        enforced_capacity_mib=rule["enforced_capacity_mib"],
    )
    return _Reading(evidence, unpiped, facts, diagnosis, coverage, flaw, script, proof)


def _result(reading: _Reading) -> RunResult:
    evidence, diagnosis, flaw = reading.evidence, reading.diagnosis, reading.flaw
    launch, ended, trace = evidence.launch, evidence.ended, evidence.trace
    peak, (state, reason) = reading.facts.peak_mib, run_outcome(reading.facts)
    notes = [*evidence.events.notes, *gpu_notes(evidence)]
    if leftovers := ended.get("leftovers"):
        notes.append(
            f"The command left these running, and they were ended: {', '.join(leftovers)}."
        )
    if flaw and state != Label.UNRESOLVED:
        notes.append(f"{flaw} The true peak may be higher.")
    steps, names = evidence.events.steps, known_metrics().longest_response
    # Earlier releases' searches, which stored no purpose, chose by speeds that included a save.
    speed = run_speed(steps, training_only="purpose" in launch)
    stages = evidence.stage_peaks_mib()
    stages |= {name: max(mib, stages.get(name, 0)) for name, mib in reading.proof.peaks_mib.items()}
    responses = (first_reported(step.metrics, names) for step in steps.values())
    result = RunResult(
        rule_version=RULE_VERSION,
        state=str(state),
        reason=str(reason),
        detail=_detail(reading, reason),
        peak_mib=peak if reason == Reason.COMPLETED else None,
        partial_peak_mib=None if reason == Reason.COMPLETED else peak,
        exit_code=ended["exit_code"],
        seconds=round(ended["end_seconds"] - ended["start_seconds"], 3),
        steps_done=sum(number > 0 for number in steps),
        longest_gap_ms=reading.coverage.longest_gap_ms,
        devices=[
            DevicePeak(uuid=device["uuid"], peak_mib=device_peak)
            for device, device_peak in zip(launch["devices"], trace.device_peaks_mib(), strict=True)
        ],
        stages=stages,
        host_peak_mib=peak if is_host(launch["source"]) else largest(trace.host_mib),
        diagnosis=json.loads(json.dumps(asdict(diagnosis))) if diagnosis else None,
        notes=notes,
        tokens_per_second=speed.tokens_per_second,
        step_seconds=speed.step_seconds,
        longest_response_tokens=max(filter(None, responses), default=None),
        step_speeds=step_speeds(steps),
        stage_seconds=stage_seconds(steps),
        coverage=reading.proof.coverage(did_all_steps=not reading.facts.missing_steps),
        failed_stage=_failed_stage(evidence, reason, stages),
    )
    return result if reason == Reason.COMPLETED else without_speed(result)


def _failed_stage(evidence: Evidence, reason: Reason, peaks_mib: dict[str, float]) -> str | None:
    """The stage that the run did not get through. None if it completed, or reported no stages."""
    if reason == Reason.COMPLETED or evidence.events.last_stage is None:
        return None
    if reason == Reason.OVER_CAPACITY and peaks_mib:  # the run may have gone on a little
        return max(peaks_mib, key=peaks_mib.__getitem__)
    return evidence.events.last_stage


def _with_trainers_exit_code(evidence: Evidence, script: ScriptRecord) -> Evidence:
    """Put in the trainer's exit code, as a script that ends in `| tee` or `&` exits with 0."""
    ended = evidence.ended.copy()
    if ended["exit_code"] != 0:
        return evidence
    did_all_steps = not evidence.events.missing_steps(evidence.launch["rule"]["required_steps"])
    if script.failed or (did_all_steps and not script.ended):
        ended["exit_code"] = 1
    elif failure := ended.get("trainer_failure"):
        ended["exit_code"] = failure["exit_code"] or 0
    return replace(evidence, ended=ended)


def _detail(reading: _Reading, reason: Reason) -> str:
    """A sentence or a line of the log that says why the run has this reason."""
    if reason == Reason.COMPLETED:
        return ""
    evidence, diagnosis = reading.unpiped, reading.diagnosis
    flaw, script = reading.flaw, reading.script
    ended, rule = evidence.ended, evidence.launch["rule"]
    required, capacity_mib = rule["required_steps"], rule["enforced_capacity_mib"] or 0
    missing = evidence.events.missing_steps(required)
    sampler_error = evidence.findings.get(Finding.ERROR) or ended["sampler_error"]
    changed = ended.get("changed_pins", [])
    error = diagnosis.evidence[0] if diagnosis and diagnosis.evidence else ""
    unclean = f"the exit code was {ended['exit_code']}." if ended["exit_code"] else f"then: {error}"
    stray = evidence.findings.get(Finding.STRAY, "")
    is_measure = evidence.launch["configuration_id"] is None
    details = {
        Reason.CONTAMINATED: contamination(evidence),
        Reason.INVALID_TRACE: f"{flaw} {sampler_error}".strip(),
        Reason.GPU_UNUSED: lack_of_use(evidence),
        Reason.WRONG_GPU: f"{stray} {_HIDDEN_GPU}" if stray and is_measure else stray,
        Reason.WRONG_SETTINGS: f"{script.fault} {'' if script.fault in error else error}".strip(),
        Reason.PIN_CHANGED: f"Pinned files changed during the run: {', '.join(changed[:5])}.",
        Reason.CLEANUP_FAILED: f"Processes {ended['survivors']} outlived SIGKILL.",
        Reason.NO_STEP_EVIDENCE: f"{missing} of {required} steps are in no file.",
        Reason.FAILED_ROLLOUTS: "The trainer's metrics report failed rollouts.",
        Reason.UNCLEAN_EXIT: f"Every step was done, but {unclean}",
        Reason.OVER_CAPACITY: f"It passed the capacity of {capacity_mib:,} MiB.",
    }
    if reading.facts.proof_cut_off:
        details[Reason.UNCLEAN_EXIT] = "Every step was done, but not the stages after them."
    if ended["detail"] in _RELEASED and ended["host_memory_kills"]:
        details[Reason.HOST_MEMORY] = "The kernel killed a process for lack of host memory."
    if reason in details:
        return details[reason]
    exit_code_tells_more = reason == Reason.UNKNOWN and ended["exit_code"]
    if diagnosis and error and reason == diagnosis.kind and not exit_code_tells_more:
        return error
    failure = ended.get("trainer_failure")
    how = failure["detail"] if failure else f"The exit code was {ended['exit_code']}."
    if ended["detail"] in _RELEASED:
        return ended["write_error"] or _RELEASED_IN_WORDS
    return ended["write_error"] or ended["detail"] or how
