"""Gather each stage's time and memory by its size, from probes or else from whole runs."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from ....protocols.probing import records
from ....protocols.probing.records import Job, ProbeResult, Settings
from ....protocols.probing.stages import (
    OFFLOAD_COLUMNS,
    RESTART_COLUMNS,
    ROLLOUT,
    SPLIT_COLUMNS,
    UTILIZATION,
    WEIGHT_SYNC,
)
from ....protocols.vocabulary import Label, Stage
from ...audit.summary import Summary
from .curves import ADVISED, FUSED, OWN, Curve, Curves, Place, Seen
from .facts import baseline_of
from .names import TOKEN_BUDGET, settings_text, split_of
from .runs import SearchRun, search_runs

_LENGTH = "max_response_length"
_AWAKE = (Stage.INITIALIZING, ROLLOUT, WEIGHT_SYNC)  # the engine's settings decide their memory
_ENGINE_COLUMNS = tuple(column for column in RESTART_COLUMNS if column != FUSED)
_MOST_STAGES = 6


def size_curves(summary: Summary) -> list[Curve]:
    """The curves of a search, in the order of a step."""
    runs = search_runs(summary)
    jobs = [run.probes["job"] for run in runs if run.probes and run.probes["job"]]
    has_whole_runs = len({r.slot.configuration_id for r in runs if not r.is_probing}) > 1
    if jobs and summary.answer and (summary.answer.used_probes or not has_whole_runs):
        return _from_probes(summary, runs, jobs[0])
    return _from_whole_runs(summary, [r for r in runs if r.has_ended and not r.is_probing])


def _from_probes(summary: Summary, runs: list[SearchRun], job: Job) -> list[Curve]:
    own = job["own"] | {_LENGTH: job["max_response_tokens"]}
    roles, answer = {OWN: own}, summary.answer
    if answer and answer.configuration_id:
        changes = answer.settings or _sealed_changes(summary, answer.configuration_id)
        copies = {
            c: value for name, value in changes.items() for c in job["followers"].get(name, ())
        }
        roles[ADVISED] = own | copies | changes
    sizes = Curves(roles, from_probes=True)
    sizes.add(
        ROLLOUT,
        [*_start_ups(runs, own), *_proofs(summary, runs, roles, ROLLOUT, WEIGHT_SYNC)],
        lambda s: ("start-up", _engine_name(s, own)),
    )
    for stage in job["stages"]:
        seen = list(_probes_of(stage, runs))
        at_cap = [each for each in seen if each.settings[_LENGTH] == own[_LENGTH]]
        if answer and answer.maximize == _LENGTH:
            alike = [each for each in seen if _has_same_batches(stage, each.settings, own)]
            alike += _proofs(summary, runs, roles, stage)
            sizes.add(stage, alike, lambda s: ("response tokens", s[_LENGTH]))
        else:
            sizes.add(stage, at_cap, _by_split(stage))
    return sizes.curves


def _sealed_changes(summary: Summary, name: str) -> Settings:
    """What probes advise may be a sealed candidate, which has all of its columns."""
    rows = summary.plan.configurations
    own = rows[baseline_of(summary) or name].settings()
    return {
        column: value for column, value in rows[name].settings().items() if value != own.get(column)
    }


def _has_same_batches(stage: str, settings: Settings, own: Settings) -> bool:
    """Whether a probe split as the script does. A token budget may have grown with the length."""
    split, own_split = split_of(stage, settings), split_of(stage, own)
    if split and own_split and split[0] == own_split[0] == TOKEN_BUDGET:
        return split[1] >= own_split[1]
    return split == own_split


def _by_split(stage: str) -> Callable[[Settings], Place]:
    return lambda settings: split_of(stage, settings)


def _by_column(column: str) -> Callable[[Settings], Place]:
    return lambda settings: (column, settings[column]) if _is_number(settings.get(column)) else None


def _probes_of(stage: str, runs: list[SearchRun]) -> Iterator[Seen]:
    """Memory is that of the worst-case batch. Time is that of the real one, scaled to a step."""
    for run in runs:
        if not (run.probes and (job := run.probes["job"])):
            continue
        results = [each for each in run.probes["results"] if each["stage"] == stage]
        real = [r for r in results if r["batch"] == records.REAL and r["outcome"] == records.OK]
        killed = run.probes["unfinished"] if run.met_the_limit else None
        for probe in [*results, *([killed] if killed and killed["stage"] == stage else [])]:
            length = probe["response_tokens"] or job["max_response_tokens"]
            settings = _kept(stage, job["launched"] | probe["settings"]) | {_LENGTH: length}
            result = next((each for each in results if each is probe), None)
            if result is None or result["outcome"] == records.OUT_OF_MEMORY:
                yield Seen(settings, None, None, is_out_of_memory=True)
            elif result["outcome"] == records.OK and result["batch"] == records.WORST_CASE:
                yield Seen(settings, result["peak_mib"], None)
            elif any(result is each for each in real[1:]):  # not the warm-up
                yield Seen(settings, None, _step_seconds(result, job))


def _kept(stage: str, settings: Settings) -> Settings:
    """Leave out the columns that have no effect on a training stage."""
    columns = (*SPLIT_COLUMNS.get(stage, ()), *OFFLOAD_COLUMNS, FUSED)
    return {column: settings[column] for column in columns if column in settings}


def _step_seconds(result: ProbeResult, job: Job) -> float | None:
    whole = job["step_sequences"].get(result["stage"])
    if result["seconds"] is None or not whole:
        return None
    working = result["seconds"] - result["moving_seconds"]
    return working * whole / (result["sequences"] or whole) + result["moving_seconds"]


def _start_ups(runs: list[SearchRun], own: Settings) -> Iterator[Seen]:
    """The peak while the engine is awake, and the time of the generations that can be compared."""
    logs = [(run, run.probes) for run in runs if run.is_probing]
    results = [each for _, log in logs if log for each in log["results"]]
    prompts = Counter(each["sequences"] for each in results if each["stage"] == ROLLOUT)
    compared = max(prompts, key=lambda count: (prompts[count], count or 0), default=None)
    for run, log in logs:
        launched = log["job"]["launched"] if log and log["job"] else run.chosen.settings or {}
        if run.met_the_limit and run.slot.failed_stage in _AWAKE:
            yield Seen(_of_engine(own | launched), None, None, is_out_of_memory=True)
        for each in log["results"] if log else ():
            if each["stage"] in _AWAKE and each["outcome"] == records.OK:
                is_timed = each["stage"] == ROLLOUT and each["sequences"] == compared
                seconds = each["seconds"] if is_timed else None
                yield Seen(_of_engine(own | launched | each["settings"]), each["peak_mib"], seconds)


def _proofs(
    summary: Summary, runs: list[SearchRun], roles: dict[str, Settings], *stages: str
) -> Iterator[Seen]:
    """The advice may lie between probes, or combine start-ups. Then only its proof has its peak."""
    name = summary.answer.configuration_id if summary.answer else None
    for slot in (run.slot for run in runs if run.slot.configuration_id == name):
        peaks = [slot.stages[stage] for stage in stages if stage in slot.stages]
        if peaks and slot.peak_mib is not None:
            yield Seen(roles[ADVISED], max(peaks), None)


def _of_engine(settings: Settings) -> Settings:
    return {c: settings[c] for c in (*_ENGINE_COLUMNS, *OFFLOAD_COLUMNS) if c in settings}


def _engine_name(settings: Settings, own: Settings) -> str:
    changed = {c: settings[c] for c in _ENGINE_COLUMNS if settings.get(c) != own.get(c)}
    return settings_text(changed).replace(UTILIZATION, "utilization") or "unchanged"


def _from_whole_runs(summary: Summary, runs: list[SearchRun]) -> list[Curve]:
    rows, search = summary.plan.configurations, summary.plan.protocol.search
    names = {
        OWN: search and search.baseline,
        ADVISED: summary.answer and summary.answer.configuration_id,
    }
    sizes = Curves({role: rows[name].settings() for role, name in names.items() if name}, False)
    labelled = [run.slot for run in runs if run.slot.state != Label.UNRESOLVED]
    ran = [(slot, rows[slot.configuration_id].settings()) for slot in labelled]

    def varies(place: Callable[[Settings], Place]) -> bool:
        return len({place(settings) for _, settings in ran} - {None}) > 1

    columns = [search.maximize if search else "", *SPLIT_COLUMNS[Stage.ACTOR_UPDATE][1:]]
    columns += [column for _, settings in ran[:1] for column in settings]
    main = next(filter(varies, map(_by_column, columns)), None)
    places = {stage: _by_split(stage) for stage in SPLIT_COLUMNS if varies(_by_split(stage))}
    if not places and main:  # a user's own command, or another column
        stages = dict.fromkeys(stage for slot in labelled for stage in slot.stages)
        stages.pop(Stage.INITIALIZING, None)
        places = dict.fromkeys(list(stages)[:_MOST_STAGES], main)
    elif varies(_by_column(UTILIZATION)):
        places = {ROLLOUT: _by_column(UTILIZATION)} | places
    for stage, place in places.items():
        seen = [
            Seen(settings, slot.stages.get(stage), (slot.stage_seconds or {}).get(stage))
            if slot.peak_mib is not None
            else Seen(settings, None, None, slot.failed_stage == stage)
            for slot, settings in ran
        ]
        sizes.add(stage, seen, place)
    if main:
        whole = [Seen(s, r.peak_mib, r.step_seconds, r.peak_mib is None) for r, s in ran]
        sizes.add("", whole, main)
    return sizes.curves


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
