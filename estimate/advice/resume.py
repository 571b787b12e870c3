"""From a log that ran out of GPU memory to the overrides with which its run can resume."""

import math
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Literal

from ...frameworks.verl.keys import VERL_DEFAULTS
from ...frameworks.verl.overrides import Overrides
from ...frameworks.verl.settings.reading import LaunchSettings, read_config, read_launch
from ...frameworks.verl.settings.values import KEY, Values
from ...frameworks.verl.split_loss import Effect, split_effect
from ...frameworks.verl.which_release import Found
from ...protocols.configuration import OWN_WORKLOAD
from ...protocols.errors import InputError, Problem, refuse
from ...protocols.planning.configuration_rows import build_configurations
from ...protocols.probing.stages import ACTOR_UPDATE, CRITIC_UPDATE
from ...protocols.reading.field_types import release_of
from ...protocols.vocabulary import Stage
from ...results.logs.log_rule import Situation, Work
from ...results.logs.memory_figures import capacity_gib, free_gib
from ..cards import log_clues
from ..launches import launch_case
from ..memory.case import Case
from ..metadata.local_models import LocalModels
from ..past_runs import PastRun
from ..unmodelled import modelled
from .changes import Change, changed, more_gpus
from .crash import Crash, Figures, Place, failed_place, read_crashed_run, step_lengths
from .crash_changes import overrides_of, resuming_ladders, with_own_budgets
from .crash_evidence import from_evidence
from .crash_room import Room
from .remedy import search_changes

_SCRIPT = "YOUR_SCRIPT"  # a log does not name it
_FIRST_WITH_WORST_CASE = (0, 8)
_SHORTER_SHARES = (3 / 4, 1 / 2, 1 / 4, 1 / 8)
_UPDATES = {ACTOR_UPDATE: Place.ACTOR_UPDATE, CRITIC_UPDATE: Place.CRITIC_UPDATE}


@dataclass(frozen=True)
class Resume:
    """Settings that should hold when responses reach their cap, or why there are none."""

    overrides: list[str] | None = None
    # Whether every stage should hold at the caps, or only the one that failed is known to.
    overrides_cover: Literal["every_stage", "failed_stage"] | None = None
    proof_command: str | None = None
    notes: list[str] = field(default_factory=list)


def resume_after(code: str, situation: Situation, log: Iterable[bytes]) -> Resume:
    """`code` and `situation` are those of the log's diagnosis, whose kind is `gpu_memory`."""
    if situation.settings.framework != "verl":
        return Resume(notes=["Overrides to resume with are worked out only for verl."])
    if not ((run := read_crashed_run(log)) and run.follows_failure):
        return _resume(code, situation, run)
    # The log's diagnosis is of its first error, but its settings are those of its last run.
    if not run.failure:
        fix = "For that run's overrides, give its part of the log alone."
        return _without("the run that failed is followed by one with other settings.", fix)
    found = _resume(run.failure.code, run.failure.situation, run)
    if not run.failure.is_own:
        return found
    stage = f", which failed in {run.failure.situation.stage}" * bool(run.failure.situation.stage)
    note = f"The log holds several failed runs. What follows is about the last{stage}."
    return replace(found, notes=[note, *found.notes])


def _resume(code: str, situation: Situation, run: PastRun | None) -> Resume:
    if (place := failed_place(code, situation)) is None:
        if situation.stage == Stage.CHECKPOINT or situation.work is Work.BROADCASTING_STATE:
            return _without("the memory of saving or loading a whole state dict is not modelled.")
        return _without("the log's traceback does not show what ran out of memory.")
    try:
        if not run or not (run.config or run.arguments):
            raise InputError(Problem("the log", "has no printed config and no command."))
        settings = _settings(run)
        crash = _crash(place, situation, run, settings)
    except InputError as error:
        fix = "Give the whole log, with the config that verl prints as it starts."
        hint = _share_that_was_free(place, situation.line)
        return _without(f"the run's settings are not known: {_first_problem(error)}", fix, *hint)
    try:
        case = _case(crash, run, settings)
    except InputError as error:
        return _without_model(crash, _first_problem(error))
    if case is None:
        return _without_model(crash, "the log does not show the GPU's size.")
    if not (room := Room(crash, case)).knows_the_place:
        return _without(f"the log's settings do not account for {place.value}.")
    return _with_model(crash, case, room)


def _without(reason: str, *more: str) -> Resume:
    return Resume(notes=[" ".join([f"No overrides: {reason}", *more])])


def _share_that_was_free(place: Place, line: str) -> list[str]:
    free_share = free_gib(line) / (capacity_gib(line) or math.nan)
    if place != Place.FREE_CHECK or math.isnan(free_share):
        return []
    return [f"By the error alone, the engine's utilization must be below {free_share:.2f}."]


def _first_problem(error: InputError) -> str:
    return f"{error.problems[0].place} {error.problems[0].cause}"


def _settings(run: PastRun) -> LaunchSettings:
    """Only the log counts: this machine's folders and packages may not be the run's."""
    found = Found(logged=run.verl_version)
    stated = {"vllm_version": run.vllm_version} if run.vllm_version else {}
    if run.config:
        return read_config(run.config, stated, found=found)
    values = Values({}, VERL_DEFAULTS).overridden_by(Overrides(run.arguments))
    return read_launch(values, stated, found)


def _crash(place: Place, situation: Situation, run: PastRun, settings: LaunchSettings) -> Crash:
    figures, last_step = Figures.of(situation), situation.activity.steps_done or 0
    columns, stack, values = settings
    refuse(values.problems)
    if not run.config and (cap := KEY["max_response_length"]) not in values:
        # The rest may be in a config file, so verl's defaults cannot be assumed.
        raise InputError(Problem(cap, "is not in the log."))
    named = {"configuration_id": "crashed", "workload_id": OWN_WORKLOAD} | columns
    if str(named.get("strategy")).lower() != "fsdp2":  # Megatron's batches have the same keys
        named["strategy"] = "fsdp"
    [row] = build_configurations([("the log's settings", named)])
    if figures.total_mib is None and run.gpu_total_mib:
        figures = figures._replace(total_mib=run.gpu_total_mib)
    # A resumed run's first step has a high number, and a step's line may lack the lengths.
    steps_done = len(run.steps) or last_step
    return Crash(place, figures, row, stack, values, steps_done, step_lengths(run))


def _case(crash: Crash, run: PastRun, settings: LaunchSettings) -> Case | None:
    """None if the GPU is not known. Raises InputError if the model is not, or is not modelled."""
    columns, stack = modelled(settings)
    clues = [each for each in log_clues(run.gpu_name, crash.figures.total_mib) if each.likely]
    if not clues or len(clues[0].likely) > 1:
        return None
    gpu = clues[0].likely[0]
    card = {"accelerator": gpu.name, "device_capacity_mib": gpu.capacity_mib}
    return with_own_budgets(
        launch_case("the log", (columns | card, stack), LocalModels(run.models))
    )


def _search(
    crash: Crash,
    case: Case,
    room: Room,
    start: Sequence[Change] = (),
    held: Collection[str] = (),
    is_cautious: bool = False,
    keeps_code: bool = False,
) -> list[Change]:
    lacking = partial(room.lacking_mib, is_cautious=is_cautious)
    ladders = partial(resuming_ladders, crash, keeps_code=keeps_code)
    return search_changes(case, lacking, start=start, held=held, ladders=ladders)


def _with_model(crash: Crash, case: Case, room: Room) -> Resume:
    notes = list(_history(crash))
    is_unexplained = crash.place != Place.CACHE and room.estimate_mib < room.least_mib
    surprise = (
        f"The memory model gives {crash.place.value} {room.estimate_mib:,.0f} MiB, but the crash "
        f"shows a need of about {room.least_mib:,.0f} or more."
    )
    if not (changes := _search(crash, case, room)):  # the laxest search, so the others fail too
        if from_evidence(crash).covers_the_run:
            return _without_model(crash, "the model does not explain this run.")
        if is_unexplained:
            notes.append(f"{surprise} Something else may hold the difference.")
        notes.append(
            f"No overrides: no setting that keeps the GPUs and the lengths should hold on the "
            f"{case.gpu.name} when responses reach {crash.row.max_response_length:,} tokens."
        )
        if crash.figures.has_company:
            notes.append("That assumes that the other processes stay on the GPU.")
        return Resume(notes=[*notes, *_what_would_hold(crash, case, room)])
    # Prefer to keep the loss, then to have room to spare, and then to run the same code.
    held = tuple(_split_effects(crash))
    wishes = product([held, ()] if held else [()], (True, False), (True, False))
    changes = next(
        filter(None, (_search(crash, case, room, (), *each) for each in wishes)), changes
    )

    if is_unexplained:
        notes.append(f"{surprise} The overrides leave room for the difference.")
    notes.append(
        f"By the memory model and this log, the overrides should hold on the {case.gpu.name} with "
        "every prompt and response at its cap."
    )
    if is_tight := bool(room.lacking_mib(changed(case, changes), is_cautious=True)):
        notes.append("They have little room to spare.")
    if not is_tight or crash.has_run_steadily:
        return _answer(crash, changes, notes, is_last_resort=True)
    notes.append("The run ended too early to show the other stages, which may still run out.")
    answer = _answer(crash, changes, notes, is_last_resort=True)
    return replace(answer, overrides_cover="failed_stage")


def _what_would_hold(crash: Crash, case: Case, room: Room) -> Iterator[str]:
    caps = (int(share * crash.row.max_response_length) for share in _SHORTER_SHARES)
    shorter = [Change({"max_response_length": cap}) for cap in caps if cap]
    on_more = "More GPUs should hold"
    if crash.steps_done:
        on_more += ", but FSDP's checkpoints load only on the number that saved them"
    has_helped = False
    for ladder, words in (
        (more_gpus(case), on_more),
        (shorter, "A lower cap should hold, but changes the training"),
    ):
        searches = (_search(crash, case, room, [start]) for start in ladder)
        if changes := next(filter(None, searches), None):
            has_helped = True
            yield f"{words}: {' '.join(overrides_of(crash, changes))}"
    if not has_helped:
        yield "Nor do more GPUs or shorter responses. Use larger GPUs or a smaller model."


def _without_model(crash: Crash, reason: str) -> Resume:
    changes, found, covers_the_run = from_evidence(crash)
    notes = [*_history(crash), *found]
    if not changes:
        return Resume(notes=[*notes, f"No overrides: they need the memory model, and {reason}"])
    notes.append(f"This follows from the log's figures without the memory model, since {reason}")
    if covers_the_run:
        return _answer(crash, changes, notes, is_last_resort=False)
    notes.append("The overrides should get past this error. Other stages may still run out.")
    answer = _answer(crash, changes, notes, is_last_resort=False)
    return replace(answer, overrides_cover="failed_stage")


def _history(crash: Crash) -> Iterator[str]:
    figures = crash.figures
    if crash.lengths:
        first, last = crash.lengths[0], crash.lengths[-1]
        earlier = f"{first.mean_response:,.0f} tokens at step {first.step} and " * (first != last)
        yield (
            f"Responses averaged {earlier}{last.mean_response:,.0f} at step {last.step}. Their cap "
            f"is {crash.row.max_response_length:,}."
        )
    if figures.lacking_mib and (figures.unallocated_mib or 0) > figures.lacking_mib:
        yield (
            f"The request lacked {figures.lacking_mib:,.0f} MiB, while torch held "
            f"{figures.unallocated_mib:,.0f} MiB in pieces that were too small for it."
        )


def _split_effects(crash: Crash) -> dict[str, Effect]:
    """By update, why another split may change the loss."""
    choice, settings = crash.stack.release_choice, dict(crash.stack.loss_settings)
    version = choice.named or (choice.version if crash.has_whole_config else None)
    stages = [ACTOR_UPDATE, *([CRITIC_UPDATE] if crash.stack.critic else [])]
    return {stage: each for stage in stages if (each := split_effect(stage, settings, version))}


def _answer(crash: Crash, changes: list[Change], notes: list[str], is_last_resort: bool) -> Resume:
    splits = {change.splits for change in changes}
    for stage, effect in _split_effects(crash).items():
        if stage in splits:
            reason = "Nothing holds with the update's present split. " if is_last_resort else ""
            notes.append(f"{reason}{effect.sentences()}")
        elif crash.place == _UPDATES[stage]:
            notes.append(f"The split is left alone. {effect.sentences()}")
    overrides = overrides_of(crash, changes)
    if release_of(crash.verl_version) >= _FIRST_WITH_WORST_CASE:
        command = ["rlvram", "fit", _SCRIPT]
    else:
        command = ["rlvram", "measure", "--", "bash", _SCRIPT]
        notes.append(
            "Before verl 0.8, no trial can run a batch at the caps. So the command resumes the "
            'real job and watches its memory. The script must pass "$@" on to verl.'
        )
    return Resume(overrides, "every_stage", shlex.join([*command, *overrides]), notes)
