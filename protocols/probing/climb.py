"""Choose the worst-case probes that map a stage's memory, from small sizes up."""

from __future__ import annotations

from collections.abc import Iterator

from .choices import Offload, Split
from .memory import LOADS, Case, Memory
from .stages import OFFLOAD_COLUMNS, UPDATES


def rungs(memory: Memory, stage: str, dynamic: bool) -> list[Split]:
    """The splits of one kind that these workers can be given, in rising order."""
    choices = memory.choices
    return [
        split
        for split in sorted({*choices.splits[stage], choices.launched[stage]})
        if split.dynamic == dynamic
        and choices.holds_a_sequence(stage, split)
        and choices.probe_settings(stage, split, choices.launched_offload) is not None
    ]


def fitted(memory: Memory, stage: str) -> dict[Split, Case]:
    """The splits whose worst case was within the margin, each with the least offload that was."""
    found: dict[Split, Case] = {}
    for case in memory.measured:
        split, is_at_cap = case.split, case.stage == stage and not case.response_tokens
        if split and is_at_cap and memory.fits(case):
            found[split] = min(found.get(split, case), case, key=lambda each: len(each.offload))
    return dict(sorted(found.items()))


def lightest(memory: Memory, stage: str) -> Case | None:
    """The first probe of a stage. After a failure it has more offload, then short responses."""
    launched = memory.choices.launched[stage]
    split = min(rungs(memory, stage, launched.dynamic), default=launched)
    if stage in memory.choices.job.get("padded_stages", ()):  # the least budget holds many rows
        split = min(rungs(memory, stage, dynamic=False), default=split)
    cases = [Case(stage, split, offload) for offload in _offloads(memory)]
    cases.append(_shortened(memory, cases[0]))
    return next((case for case in cases if not memory.is_barred(case)), None)


def offload_trials(memory: Memory) -> Iterator[Case]:
    """Switch each offload alone, in the update that loads its state anyway, to learn its size."""
    choices = memory.choices
    for stage in choices.stages:
        first = lightest(memory, stage) if stage in UPDATES else None
        for name in OFFLOAD_COLUMNS:
            can_differ = len({name in offload for offload in choices.offloads}) > 1
            if first and can_differ and name in LOADS[stage] and name not in memory.state_mib:
                case = first._replace(offload=first.offload ^ {name})
                if case not in memory.measured and memory.may_try(case):
                    yield case


def towards(memory: Memory, stage: str, dynamic: bool, top: int | None, leap: bool) -> Case | None:
    """The next size above those probed, up to `top`. A leap skips sizes while room is ample."""
    probed = [
        case.split.size
        for case in memory.measured
        if case.stage == stage and case.split and case.split.dynamic == dynamic
        if not case.response_tokens
    ]
    ahead = [
        split
        for split in rungs(memory, stage, dynamic)
        if max(probed, default=0) < split.size <= (top or split.size)
    ]
    for split in reversed(ahead[1:] if leap and probed else []):
        case = Case(stage, split, memory.choices.launched_offload)
        if memory.may_try(case) and memory.peak(case) + memory.growth(case) <= memory.limit_mib:
            return case
    if not ahead:
        return None
    return _placed(memory, stage, ahead[0]) or second_point(memory, stage)


def skipped(memory: Memory, stage: str) -> Iterator[Case]:
    """Sizes that a leap passed over, and those that did not fit but would with more offload."""
    passed = fitted(memory, stage)
    for dynamic in (False, True):
        sizes = [each.split for each in memory.measured if each.stage == stage and each.split]
        top = max((split.size for split in sizes if split.dynamic == dynamic), default=0)
        for split in reversed(rungs(memory, stage, dynamic)):
            if (
                split.size <= top
                and split not in passed
                and (case := _placed(memory, stage, split))
            ):
                yield case


def second_point(memory: Memory, stage: str) -> Case | None:
    """One peak gives no slope. Where no larger size is known to be safe, go down for another."""
    seen = [case for case in memory.measured if case.stage == stage]
    if len({memory.tokens(case) for case in seen}) != 1:
        return None
    case = _shortened(memory, seen[0])
    is_lighter = memory.tokens(case) < memory.tokens(seen[0])
    return case if is_lighter and not memory.is_barred(case) else None


def _shortened(memory: Memory, case: Case) -> Case:
    """A lighter case, with short responses. A budget shrinks too, or more rows would fill it."""
    choices, (stage, split, offload, _) = memory.choices, case
    length = max(1, choices.job["max_response_tokens"] // 4)
    if split and split.dynamic:
        least = choices.least_budget(stage, length)
        is_padded = stage in choices.job.get("padded_stages", ())
        smaller = Split(True, least if is_padded else max(least, split.size // 2))
        if choices.probe_settings(stage, smaller, offload) is not None:
            split = smaller
    return Case(stage, split, offload, length)


def _placed(memory: Memory, stage: str, split: Split) -> Case | None:
    cases = (Case(stage, split, offload) for offload in _offloads(memory))
    return next(
        (case for case in cases if case not in memory.measured and memory.may_try(case)), None
    )


def _offloads(memory: Memory) -> list[Offload]:
    """As launched, and then the leanest if it is leaner."""
    choices = memory.choices
    leanest = choices.offloads[-1]
    is_usable = choices.probe_settings("", None, leanest) is not None
    return [
        choices.launched_offload,
        *([leanest] if is_usable and leanest > choices.launched_offload else []),
    ]
