"""The observations in a campaign's folder, such as one that `fit` wrote."""

from collections.abc import Iterator, Sequence

from ...frameworks.verl.launched import as_launched, stack_overrides
from ...frameworks.verl.overrides import Overrides
from ...frameworks.verl.settings.reading import read_changes
from ...protocols.probing.stages import SPLIT_COLUMNS
from ...protocols.search.runs import Purpose
from ...protocols.vocabulary import Label, Stage
from ...results.audit.audited_folder import AuditedFolder, has_evidence, peak_stage
from ...results.audit.search_slots import MISLEADING
from ...results.audit.slots import LabelledConfiguration, Slot
from ...results.audit.summary import Summary
from ...results.run.evidence import Evidence
from ...results.run.forced_lengths import responses_below_cap
from ...results.run.growth import run_growth
from ...results.run.proof import read_proof_record
from ..calibration.constants import Observation
from ..memory.case import Case
from ..metadata.from_checkpoint import ModelFinder
from ..unmodelled import modelled
from .probes import is_as_modelled, probe_observations, stage_observation
from .runs import ScriptRun, at_worst_case, real_tokens, step_stage_peaks, within_caps


def campaign_observations(
    audited: AuditedFolder, audit: Summary, find_model: ModelFinder
) -> Iterator[Observation]:
    if audit.plan.protocol.script:
        return _script_observations(audited, audit, find_model)
    return _row_observations(audit, find_model)


def _row_observations(audit: Summary, find_model: ModelFinder) -> Iterator[Observation]:
    protocol = audit.plan.protocol
    given = Overrides(protocol.verl_overrides)
    rows = {row.configuration_id: as_launched(row, given) for row in audit.plan.complete_rows}
    overrides = stack_overrides(protocol.verl_overrides, protocol.allocation_nodes)
    _, stack = modelled(read_changes(overrides))
    for each in audit.configurations:
        slots = audit.slots_of[each.configuration_id]
        if each.label != Label.UNRESOLVED and not any(map(_went_past_its_steps, slots)):
            row = rows[each.configuration_id]
            case = Case(row, find_model(str(row.model_id), protocol.model_revision), stack)
            fullest = [peak_stage(slot) for slot in slots if slot.peak_mib == each.peak_mib]
            stages = {name: each.peak_mib for name in fullest[:1] if name and each.peak_mib}
            yield _whole(case, each, slots, stages)


def _script_observations(
    audited: AuditedFolder, audit: Summary, find_model: ModelFinder
) -> Iterator[Observation]:
    def run_of(slot: Slot) -> ScriptRun:
        return ScriptRun(audit.plan, slot, audit.campaign.folder / str(slot.folder), find_model)

    for slot in audit.slots:
        is_trusted = has_evidence(slot) and slot.reason not in MISLEADING
        if slot.purpose == Purpose.PROBE and is_trusted and (run := run_of(slot)).config:
            yield from probe_observations(run, slot)
    for each in audit.configurations:
        slots = audit.slots_of[each.configuration_id]
        resolved = [
            (slot, evidence, run)
            for slot in slots
            if slot.state != Label.UNRESOLVED
            if (evidence := audited.evidence(slot)) and (run := run_of(slot)).config
        ]
        if any(map(_went_past_its_steps, slots)):
            for slot, evidence, run in resolved:
                yield from _proof_observations(slot, evidence, run)
        elif resolved and each.label != Label.UNRESOLVED:
            runs = [evidence for _, evidence, _ in resolved]
            yield _whole(_as_run(resolved[0][2], runs), each, slots, step_stage_peaks(runs))


def _went_past_its_steps(slot: Slot) -> bool:
    """After its steps, a search's run passes made-up sequences, so its peak is not theirs."""
    return bool(slot.coverage and (slot.coverage["stages"] or slot.failed_stage))


def _whole(
    case: Case, result: LabelledConfiguration, slots: Sequence[Slot], stages: dict[str, float]
) -> Observation:
    failed = (slot.failed_stage for slot in slots if slot.state == Label.MEMORY_FAILURE)
    return Observation(case, Label(result.label), result.peak_mib, stages, next(failed, None))


def _as_run(run: ScriptRun, evidence: Sequence[Evidence]) -> Case:
    case = run.case()
    # Some engines and releases ignore ignore_eos.
    if case.row.force_response_length and any(map(responses_below_cap, evidence)):
        case = case.with_columns(force_response_length=False)
    return within_caps(case, real_tokens(evidence))


def _proof_observations(slot: Slot, evidence: Evidence, run: ScriptRun) -> Iterator[Observation]:
    """The real steps at their own lengths, and each stage after them at the worst case."""
    case, proof = _as_run(run, [evidence]), read_proof_record(evidence.folder, evidence.launch)
    if peak_mib := max(run_growth(evidence).step_peaks_mib.values(), default=None):
        stages = step_stage_peaks([evidence])
        yield Observation(case, case.label_at(peak_mib), peak_mib, stages, is_whole_run=False)
    worst = at_worst_case(case)
    for stage, mib in proof.peaks_mib.items():
        if stage in (*SPLIT_COLUMNS, Stage.WEIGHT_SYNC):
            # The forward passes ran at their own sizes, so none need be the model's largest.
            is_exact = stage != Stage.ACTOR_LOGPROB and is_as_modelled(worst, stage, True)
            yield stage_observation(worst, stage, mib, is_floor=not is_exact)
    if slot.state == Label.MEMORY_FAILURE:
        failed = worst if proof.has_begun and slot.failed_stage != Stage.VALIDATION else case
        yield Observation(failed, Label.MEMORY_FAILURE, None, {}, slot.failed_stage, False)
