"""Each probe of a start-up as evidence about one stage, at the probe's settings and tokens."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from ...frameworks.verl.keys import MINI_BATCH, USE_V1
from ...frameworks.verl.overrides import spell
from ...frameworks.verl.stage_keys import (
    CRITIC_SECTIONS,
    LEGACY_TRAINER,
    STAGE_COLUMNS,
    V1_TRAINER,
    stage_keys,
)
from ...protocols.probing.evidence import probed_startups
from ...protocols.probing.history import Startup
from ...protocols.probing.records import OK, OUT_OF_MEMORY, WORST_CASE, Job, ProbeResult
from ...protocols.probing.stages import ACTOR_LOGPROB, ACTOR_UPDATE, ROLLOUT, SPLIT_COLUMNS, UPDATES
from ...protocols.vocabulary import Label, Reason
from ...results.audit.slots import Slot
from ...results.run.probes import read_probe_log
from ...results.run.script_record import select
from ..calibration.constants import Observation
from ..memory.case import Case
from .runs import ScriptRun, at_worst_case, within_caps

_FORWARD_PASSES = [stage for stage in SPLIT_COLUMNS if stage not in UPDATES]


def probe_observations(run: ScriptRun, slot: Slot) -> Iterator[Observation]:
    ran_out = slot.reason == Reason.GPU_MEMORY
    startup = Startup({}, read_probe_log(run.folder), ran_out, interrupted=not ran_out)
    probed = probed_startups([startup])
    if ran_out and not probed:  # its one real step, of a smaller batch, did not fit
        case = run.case({"total_training_steps": 1})
        yield Observation(case, Label.MEMORY_FAILURE, None, {}, slot.failed_stage, False)
    for _, job, results, *_ in probed:
        cases: dict[str, Case] = {}  # a timing is repeated many times
        for probe in results:
            stage, peak_mib = probe["stage"], probe["peak_mib"]
            has_peak = probe["outcome"] == OK and peak_mib
            if not (has_peak or probe["outcome"] == OUT_OF_MEMORY):
                continue
            key = repr([stage, probe["settings"], probe["batch"], *_sizes(probe)])
            case = cases[key] = cases.get(key) or _probed_case(run, job, probe)
            if has_peak and peak_mib:
                is_floor = not is_as_modelled(case, stage, probe["batch"] == WORST_CASE)
                yield stage_observation(case, stage, peak_mib, is_floor)
            else:
                yield Observation(case, Label.MEMORY_FAILURE, None, {}, stage, is_whole_run=False)


def stage_observation(case: Case, stage: str, peak_mib: float, is_floor: bool) -> Observation:
    stages = {stage: peak_mib}
    return Observation(case, Label.UNRESOLVED, None, stages, is_whole_run=False, is_floor=is_floor)


def is_as_modelled(case: Case, stage: str, is_worst_case: bool) -> bool:
    """Whether a stage that ran alone held all that the model's moment holds.

    A real batch may be only a part of a step's, a lone weight sync follows no update, and the
    reference's or critic's forward pass shares its moment with the actor's.
    """
    is_padded_budget = case.row.use_dynamic_bsz and not case.stack.remove_padding
    has_known_tokens = is_worst_case and not is_padded_budget
    return stage == ROLLOUT or (has_known_tokens and stage in (ACTOR_LOGPROB, *UPDATES))


def _sizes(probe: ProbeResult) -> tuple[int | None, int | None]:
    return probe["response_tokens"], probe["sequences"] if probe["stage"] == ROLLOUT else None


def _probed_case(run: ScriptRun, job: Job, probe: ProbeResult) -> Case:
    """A start-up generates a smaller batch than the script's, but probes at the script's own."""
    response_tokens, prompts = _sizes(probe)
    settings = {name: value for name, value in probe["settings"].items() if value is not None}
    if probe["stage"] in _FORWARD_PASSES:
        settings.pop("critic_max_tokens", None)  # it may share its key with the forward pass's
        settings |= _smallest_other_passes(probe["stage"], job)
    columns: dict[str, Any] = {k: v for k, v in settings.items() if k not in STAGE_COLUMNS}
    columns |= {"train_batch_size": prompts or job["step_prompts"], "total_training_steps": 2}
    columns["max_response_length"] = response_tokens or job["max_response_tokens"]
    runner = V1_TRAINER if select(run.config, USE_V1) else LEGACY_TRAINER
    overrides = [
        f"++{key}={spell(value)}"
        for column, value in settings.items()
        if column in STAGE_COLUMNS
        for key in stage_keys(column, runner, CRITIC_SECTIONS[0])
    ]
    share = job["divisible_sequences"][ACTOR_UPDATE] / job["step_sequences"][ACTOR_UPDATE]
    epochs = select(run.config, "actor_rollout_ref.actor.ppo_epochs") or 1
    overrides.append(f"++{MINI_BATCH}={math.ceil(job['step_prompts'] * share * epochs)}")
    case = run.case(columns | {"mean_response_tokens": None}, overrides)
    if probe["batch"] == WORST_CASE and probe["stage"] in SPLIT_COLUMNS:
        return at_worst_case(case)
    return within_caps(case.with_columns(force_response_length=False), _real_tokens(job))


def _smallest_other_passes(stage: str, job: Job) -> dict[str, Any]:
    """The model has one moment for all forward passes, so the probed one must be the largest."""
    own, longest = SPLIT_COLUMNS[stage], job["max_prompt_tokens"] + job["max_response_tokens"]
    # With LoRA, the actor also serves as the reference, so the two passes share their sizes.
    tied = {name for group in job["same_value"] if {*group} & {*own} for name in group} | {*own}
    return {
        column: size
        for other in map(SPLIT_COLUMNS.__getitem__, _FORWARD_PASSES)
        for column, size in ((other.micro_batch, 1), (other.token_budget, longest))
        if column not in tied
    }


def _real_tokens(job: Job) -> dict[str, float]:
    prompts = [prompt for prompt, _ in job["lengths"]]
    responses = [tokens for _, group in job["lengths"] for tokens in group]
    if not responses:
        return {}
    return {
        "mean_prompt_tokens": fmean(prompts),
        "longest_prompt_tokens": max(prompts),
        "mean_response_tokens": max(1, fmean(responses)),
    }
