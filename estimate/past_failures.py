"""What a past run proves about a launch that is predicted from it, and what it leaves open."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..frameworks.verl.keys import REF, ROLLOUT
from ..frameworks.verl.overrides import Overrides
from ..frameworks.verl.settings.values import flattened
from ..protocols.errors import InputError
from ..protocols.vocabulary import Label, Reason, Stage
from ..results.logs.gpu_memory import has_company
from ..results.logs.log_rule import Work
from ..results.logs.memory_figures import free_gib, requested_gib
from .calibration.constants import Observation
from .cards import log_clues
from .launches import launch_case, read_run
from .memory.case import Case
from .metadata.from_checkpoint import ModelFinder
from .observations import calibrated_estimator
from .past_runs import PastRun

_RELEASES = ("verl_version", "vllm_version")
_SAME_SIZE = 1.03  # the capacities of GPUs that a log's total cannot tell apart
# A diagnosis has no stages of their own for these.
_STAGE_OF_WORK: dict[Work | None, str] = {
    Work.REWARD_MODEL: Stage.REWARD,
    Work.CRITIC_VALUES: Stage.CRITIC_VALUES,
    Work.CRITIC_STATE: Stage.CRITIC_UPDATE,
    Work.CRITIC_UPDATE: Stage.CRITIC_UPDATE,
}
_DIAGNOSE = "`rlvram diagnose` gives overrides for the length caps."


def with_logged_budgets(case: Case, run: PastRun, overrides: Sequence[str] = ()) -> Case:
    """Keep the log-probabilities' token budgets when the update's is lowered.

    A printed config does not tell whether they follow it, or were set to the same figure. After a
    failure they are kept in any case, so that a remedy names each one that it needs lower.
    """
    logged, given, stack = flattened(run.config or {}), Overrides(overrides).keys, case.stack
    update = case.row.max_tokens_per_gpu if case.row.use_dynamic_bsz else None
    for name, worker in (("logprob_token_cap", ROLLOUT), ("ref_token_cap", REF)):
        text = logged.get(key := f"{worker}.log_prob_max_token_len_per_gpu", "")
        if not (update and text.isdecimal()) or key in given or getattr(stack, name):
            continue
        if int(text) > update:
            stack = stack.noting(f"{key} is taken to stay at the log's {text}.")
        if int(text) > update or (int(text) == update and run.failure):
            stack = stack.model_copy(update={name: int(text)})
    return replace(case, stack=stack)


def after_failure(
    case: Case,
    run: PastRun,
    stated: Mapping[str, Any],
    find_model: ModelFinder,
    learn: Callable[[Observation], None],
) -> Case:
    """Hold the case to its log's failure: as a measurement to `learn`, and else by an objection."""
    if not (failure := run.failure):
        return case
    situation = failure.situation
    stage = _STAGE_OF_WORK.get(situation.work, situation.stage)
    who = "The log's run" if failure.is_own else "Earlier in the log, what may be the same launch"
    fact = f"{who} ran out of GPU memory{f' in {stage}' if stage else ''}"

    def objecting(reason: str) -> Case:
        return replace(case, stack=case.stack.objecting(f"{fact}, {reason}. {_DIAGNOSE}"))

    if has_company(situation):
        return objecting("while other processes held much of the GPU")
    likely = next(log_clues(run.gpu_name, run.gpu_total_mib)).likely
    if len(likely) != 1:
        return objecting("on a GPU whose size the log does not show")
    card = {"accelerator": likely[0].name, "device_capacity_mib": likely[0].capacity_mib}
    if max(ratio := case.capacity_mib / likely[0].capacity_mib, 1 / ratio) <= _SAME_SIZE:
        card = {"accelerator": case.gpu.name, "device_capacity_mib": case.capacity_mib}
    releases = {name: stated[name] for name in _RELEASES if name in stated}
    try:
        failed = launch_case("the log", read_run(run, (), releases | card), find_model)
    except InputError:  # only the user's own words complete it, and they may be a change
        return objecting("with a model or a setting that the log does not show")
    failed = with_logged_budgets(failed, run)
    if calibrated_estimator().predict(failed).verdict == "fits":
        case = objecting("which the memory model does not explain")
        failed = replace(failed, stack=failed.stack.objecting(case.stack.objections[-1]))
    else:
        case = replace(case, stack=case.stack.noting(f"{fact}. {_DIAGNOSE}"))
    lacking_mib = 1024 * (requested_gib(situation.line) - free_gib(situation.line))
    # A KV cache that is too small lacks a part of the engine's budget, and not of the GPU.
    has_figure = failure.code == Reason.GPU_MEMORY and lacking_mib > 0
    needed = {stage: failed.capacity_mib + lacking_mib} if stage and has_figure else {}
    found = Observation(failed, Label.MEMORY_FAILURE, None, needed, failed_stage=stage)
    learn(replace(found, is_whole_run=failure.is_own, is_floor=True))
    return case
