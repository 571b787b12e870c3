"""Gather each stage's time and memory by its size, from probes or else from whole runs."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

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
from .names import TOKEN_BUDGET, amount, capitalized, listed, settings_text, split_of, stage_name
from .runs import SearchRun, search_runs

OWN, ADVISED = "yours", "advised"
_LENGTH, _FUSED = "max_response_length", "use_fused_kernels"
_AWAKE = (Stage.INITIALIZING, ROLLOUT, WEIGHT_SYNC)  # the engine's settings decide their memory
_ENGINE_COLUMNS = tuple(column for column in RESTART_COLUMNS if column != _FUSED)
_MOST_STAGES = 6

# Where a measurement lies: the unit of its size, and the size. None if it has no place.
Place = tuple[str, Any] | None


@dataclass(frozen=True)
class Size:
    """What was measured of one stage at one setting."""

    name: str
    value: float | None  # None for a setting that is no number, such as a start-up's
    peak_mib: float | None
    seconds: float | None
    is_out_of_memory: bool
    role: str  # OWN, ADVISED, both, or neither
    unlike: tuple[str, ...]  # how its offload or kernels differed from the advice's


@dataclass(frozen=True)
class Curve:
    """One stage's sizes of one unit, in rising order."""

    stage: str  # empty for the whole run
    unit: str
    sizes: list[Size]
    from_probes: bool

    @property
    def unlike(self) -> tuple[str, ...]:
        """How all of its sizes differed from the advice."""
        ways = [size.unlike for size in self.sizes if size.peak_mib is not None]
        return tuple(way for way in ways[0] if all(way in each for each in ways)) if ways else ()

    def remark(self, size: Size) -> str:
        """How one size differed from the advice, beyond what all of them share."""
        return ", ".join(way for way in size.unlike if way not in self.unlike)

    @property
    def title(self) -> str:
        title = f"{capitalized(stage_name(self.stage) or 'the whole run')}, by {self.unit}"
        return f"{title} (measured with {listed(self.unlike)})" if self.unlike else title


class _Seen(NamedTuple):
    """One measurement of one stage."""

    settings: Settings
    peak_mib: float | None
    seconds: float | None
    is_out_of_memory: bool = False


@dataclass
class _Sizes:
    """Turns a search's measurements into curves, and marks the own and the advised setting."""

    roles: dict[str, Settings]
    from_probes: bool
    curves: list[Curve] = field(default_factory=list)

    def add(self, stage: str, seen: list[_Seen], place: Callable[[Settings], Place]) -> None:
        groups: dict[str, dict[Any, list[_Seen]]] = {}
        for each in seen:
            has_figure = each.peak_mib is not None or each.seconds or each.is_out_of_memory
            if has_figure and (found := place(each.settings)):
                groups.setdefault(found[0], {}).setdefault(found[1], []).append(each)
        roles: dict[Place, list[str]] = {}
        for role, settings in self.roles.items() if groups else ():
            roles.setdefault(found := place(settings), []).append(role)
            if found:  # a size that was too large to try still has its place
                groups.setdefault(found[0], {}).setdefault(found[1], [])
        for unit, by_size in sorted(groups.items()):
            is_numeric = not any(isinstance(value, str) for value in by_size)
            sizes = [
                self._size(value, by_size[value], roles.get((unit, value), []))
                for value in (sorted(by_size) if is_numeric else by_size)
            ]
            self.curves.append(Curve(stage, unit, sizes, self.from_probes))

    def _size(self, value: Any, seen: list[_Seen], roles: list[str]) -> Size:
        """A size may be measured under several settings. Those nearest the advice stand for it."""
        wanted = self.roles.get(roles[-1] if roles else ADVISED) or self.roles.get(OWN, {})

        def nearest(found: list[_Seen]) -> list[_Seen]:
            far = [sum(e.settings.get(c) != v for c, v in wanted.items()) for e in found]
            return [each for each, distance in zip(found, far, strict=True) if distance == min(far)]

        memory = nearest([e for e in seen if e.peak_mib is not None or e.is_out_of_memory])
        timed = [each.seconds or 0 for each in nearest([e for e in seen if e.seconds])]
        failed = any(each.is_out_of_memory for each in memory)
        return Size(
            name=amount(value),
            value=None if isinstance(value, str) else value,
            peak_mib=None if failed else max((e.peak_mib or 0 for e in memory), default=None),
            seconds=median(timed) if timed else None,
            is_out_of_memory=failed,
            role=", ".join(roles),
            unlike=self._unlike(memory[0].settings) if memory else (),
        )

    def _unlike(self, settings: Settings) -> tuple[str, ...]:
        usual = self.roles.get(ADVISED) or self.roles.get(OWN, {})
        more = sum(
            bool(settings[column]) - bool(usual.get(column))
            for column in OFFLOAD_COLUMNS
            if column in settings
        )
        ways = ["more offload" if more > 0 else "less offload"] if more else []
        if _FUSED in settings and bool(settings[_FUSED]) != bool(usual.get(_FUSED)):
            ways.append("fused kernels" if settings[_FUSED] else "no fused kernels")
        return tuple(ways)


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
        changes = answer.settings or {}
        copies = {
            c: value for name, value in changes.items() for c in job["followers"].get(name, ())
        }
        roles[ADVISED] = own | copies | changes
    sizes = _Sizes(roles, from_probes=True)
    sizes.add(
        ROLLOUT,
        [*_start_ups(runs, own), *_proofs(summary, runs, roles)],
        lambda s: ("start-up", _engine_name(s, own)),
    )
    for stage in job["stages"]:
        seen = list(_probes_of(stage, runs))
        at_cap = [each for each in seen if each.settings[_LENGTH] == own[_LENGTH]]
        if answer and answer.maximize == _LENGTH:
            alike = [each for each in seen if _has_same_batches(stage, each.settings, own)]
            sizes.add(stage, alike, lambda s: ("response tokens", s[_LENGTH]))
        else:
            sizes.add(stage, at_cap, _by_split(stage))
    return sizes.curves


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


def _probes_of(stage: str, runs: list[SearchRun]) -> Iterator[_Seen]:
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
                yield _Seen(settings, None, None, is_out_of_memory=True)
            elif result["outcome"] == records.OK and result["batch"] == records.WORST_CASE:
                yield _Seen(settings, result["peak_mib"], None)
            elif any(result is each for each in real[1:]):  # not the warm-up
                yield _Seen(settings, None, _step_seconds(result, job))


def _kept(stage: str, settings: Settings) -> Settings:
    """Leave out the columns that have no effect on a training stage."""
    columns = (*SPLIT_COLUMNS.get(stage, ()), *OFFLOAD_COLUMNS, _FUSED)
    return {column: settings[column] for column in columns if column in settings}


def _step_seconds(result: ProbeResult, job: Job) -> float | None:
    whole = job["step_sequences"].get(result["stage"])
    if result["seconds"] is None or not whole:
        return None
    working = result["seconds"] - result["moving_seconds"]
    return working * whole / (result["sequences"] or whole) + result["moving_seconds"]


def _start_ups(runs: list[SearchRun], own: Settings) -> Iterator[_Seen]:
    """The peak while the engine is awake, and the time of the generations that can be compared."""
    logs = [(run, run.probes) for run in runs if run.is_probing]
    results = [each for _, log in logs if log for each in log["results"]]
    prompts = Counter(each["sequences"] for each in results if each["stage"] == ROLLOUT)
    compared = max(prompts, key=lambda count: (prompts[count], count or 0), default=None)
    for run, log in logs:
        launched = log["job"]["launched"] if log and log["job"] else run.chosen.settings or {}
        if run.met_the_limit and run.slot.failed_stage in _AWAKE:
            yield _Seen(_of_engine(own | launched), None, None, is_out_of_memory=True)
        for each in log["results"] if log else ():
            if each["stage"] in _AWAKE and each["outcome"] == records.OK:
                is_timed = each["stage"] == ROLLOUT and each["sequences"] == compared
                seconds = each["seconds"] if is_timed else None
                yield _Seen(
                    _of_engine(own | launched | each["settings"]), each["peak_mib"], seconds
                )


def _proofs(summary: Summary, runs: list[SearchRun], roles: dict[str, Settings]) -> Iterator[_Seen]:
    """The advice may combine what several start-ups found. Then only its proof has its peak."""
    name = summary.answer.configuration_id if summary.answer else None
    for slot in (run.slot for run in runs if run.slot.configuration_id == name):
        peaks = [slot.stages[stage] for stage in (ROLLOUT, WEIGHT_SYNC) if stage in slot.stages]
        if peaks and slot.peak_mib is not None:
            yield _Seen(_of_engine(roles[ADVISED]), max(peaks), None)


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
    sizes = _Sizes({role: rows[name].settings() for role, name in names.items() if name}, False)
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
            _Seen(settings, slot.stages.get(stage), (slot.stage_seconds or {}).get(stage))
            if slot.peak_mib is not None
            else _Seen(settings, None, None, slot.failed_stage == stage)
            for slot, settings in ran
        ]
        sizes.add(stage, seen, place)
    if main:
        whole = [_Seen(s, r.peak_mib, r.step_seconds, r.peak_mib is None) for r, s in ran]
        sizes.add("", whole, main)
    return sizes.curves


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
