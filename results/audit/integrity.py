"""Is every file as it was written, and was every promise kept?"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from ...protocols.errors import Problem
from ...protocols.planning.claims import plan_claims
from ...protocols.planning.seals import seal_problems
from ..store.campaign import CONFIGURATIONS, HEADER, PLAN, RESTORE
from ..store.files import numbered
from ..store.history import CLOCK_SKEW_SECONDS, History
from ..store.records import (
    ACCOUNTING,
    ALLOCATIONS,
    CLAIMS,
    EXIT,
    IDLE_AFTER,
    LAUNCH,
    LOGS,
    RESULT,
    STOPS,
    SUBMISSIONS,
    WORK,
    claim_folder,
    claim_record,
    run_folder,
)
from ..store.run_files import hash_run_files, is_litter
from ..store.two_part import SECOND_PARTS, second_part, stand_in, was_removed
from .costs import AllocationCost, least_gpu_seconds

_SERIES = (SUBMISSIONS, ALLOCATIONS, STOPS, ACCOUNTING)
TOP_LEVEL_RECORDS = (HEADER, PLAN, CONFIGURATIONS, CLAIMS, LOGS, WORK, *_SERIES)


def edited(name: str) -> Problem:
    return Problem(name, "is not as it was written: edited, cut short or swapped.", RESTORE)


def missing(name: str) -> Problem:
    return Problem(name, "is missing.", RESTORE)


def extra(name: str) -> Problem:
    return Problem(name, "is extra: rlvram did not write it.", "move it out of the campaign.")


def run_file_problems(history: History, run: str) -> list[Problem]:
    records = {name: history.read(f"{run}/{name}") for name in (RESULT, IDLE_AFTER, EXIT, LAUNCH)}
    problems = [edited(f"{run}/{name}") for name in records if f"{run}/{name}" in history.broken]
    if records[EXIT] is None:
        lost = records[RESULT] and f"{run}/{EXIT}" not in history.broken
        return [*problems, missing(f"{run}/{EXIT}")] if lost else problems
    return problems + changed_files(history.campaign.folder, run, records[EXIT]["files"])


def changed_files(root: Path, run: str, recorded: dict[str, str]) -> list[Problem]:
    problems, found = [], hash_run_files(root / run)
    for name in sorted(recorded.keys() | found.keys()):
        if recorded.get(name) != found.get(name):
            fault = extra if name not in recorded else missing if name not in found else edited
            problems.append(fault(f"{run}/{name}"))
    return problems


def claim_problems(history: History) -> Iterator[tuple[int, str, Problem]]:
    """Problems that take a whole claim's labels away, with its index and the slots' reason."""
    store = history.campaign.store
    takers = defaultdict(set)
    for number, end in history.ends.items():
        if end["took_claim"] and number in history.allocations:
            takers[history.allocations[number]["claim"]].add(number)
    for claim in history.campaign.plan.claims:
        index, name = claim.index, claim_record(claim.index)
        if taken := history.claims.get(index):
            takers[index].add(taken["allocation"])
        elif index in history.claims:
            yield index, "evidence_changed", edited(name)
        # Read again, as it may have been taken since the snapshot.
        elif (takers[index] or store.names(run_folder(index, 0))) and not history.read(name):
            yield index, "evidence_changed", missing(name)
        if len(takers[index]) > 1:
            numbers = " and ".join(map(str, sorted(takers[index])))
            cause = f"was run twice, by allocations {numbers}: its first records were removed."
            yield index, "ran_twice", Problem(claim_folder(index), cause, "use a new campaign.")


def campaign_problems(history: History, allocations: list[AllocationCost]) -> Iterator[Problem]:
    plan = history.campaign.plan
    yield from _layout_problems(history)
    yield from _reference_problems(history)
    yield from seal_problems(plan)
    if plan_claims(plan.protocol, plan.configurations.values()) != plan.claims:
        yield Problem(PLAN, "is not the plan that the protocol gives.", RESTORE)
    cap = plan.protocol.resource_cap
    if (most := most_at_once(history)) > cap.max_concurrent_allocations:
        cause = f"is {cap.max_concurrent_allocations}, but {most} allocations ran at once."
        yield Problem("resource_cap.max_concurrent_allocations", cause)
    if (hours := least_gpu_seconds(allocations) / 3600) > cap.maximum_reserved_gpu_hours:
        cause = f"is {cap.maximum_reserved_gpu_hours:g}, but the allocations used {hours:.4g}."
        yield Problem("resource_cap.maximum_reserved_gpu_hours", cause)
    yield from map(edited, sorted(history.broken))


def unrelated_files(history: History) -> list[str]:
    """Files at the top of the folder that are no records, such as a saved report."""
    known = {*TOP_LEVEL_RECORDS, history.campaign.header["protocol_file"]}
    return [n for n in history.campaign.store.names("") if n not in known and not is_litter(n)]


def most_at_once(history: History) -> int:
    """The most allocations that held a claim at one time."""
    takers = [
        (history.allocations[number], claim["after_seconds"], history.ends[number]["seconds"])
        for claim in history.claims.values()
        if claim
        and (number := claim["allocation"]) in history.allocations
        and number in history.ends
    ]
    one_clock = len({allocation["process"]["boot"] for allocation, _, _ in takers}) == 1
    changes = []
    for allocation, taken, ended in takers:
        start = allocation["started_monotonic"] if one_clock else allocation["started_at"]
        last = max(taken, ended - (0 if one_clock else CLOCK_SKEW_SECONDS))
        changes += [(start + taken, 1), (start + last, -1)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _layout_problems(history: History) -> Iterator[Problem]:
    store, claims = history.campaign.store, history.campaign.plan.claims

    def strangers(folder: str, names: list[str], known: set[str]) -> Iterator[Problem]:
        paths = (f"{folder}/{name}" for name in names if not is_litter(name))
        return (extra(path) for path in paths if path not in known)

    for folder in _SERIES:
        names, numbers = store.names(folder), store.numbers(folder)
        known = {numbered(folder, number) for number in numbers}
        if folder in SECOND_PARTS:
            known |= {second_part(folder, number) for number in numbers}
            known |= {stand_in(folder, number) for number in (*numbers, len(numbers) + 1)}
        yield from strangers(folder, names, known)
        absent = set(range(1, len(numbers) + 1)) - set(numbers)
        yield from (missing(numbered(folder, number)) for number in sorted(absent))
    yield from strangers(CLAIMS, store.names(CLAIMS), {claim_folder(c.index) for c in claims})
    for claim in claims:
        folder = claim_folder(claim.index)
        runs = {run_folder(claim.index, position) for position in range(len(claim.runs))}
        yield from strangers(folder, store.names(folder), {claim_record(claim.index), *runs})


def _reference_problems(history: History) -> Iterator[Problem]:
    """Records that another record vouches for."""
    expected = [numbered(ALLOCATIONS, c["allocation"]) for c in history.claims.values() if c]
    expected += [
        numbered(SUBMISSIONS, allocation["submission"])
        for allocation in history.allocations.values()
        if allocation["submission"]
    ]
    expected += [name for end in history.ends.values() for name in end["records"]]
    expected += [numbered(STOPS, 1) for end in history.ends.values() if end["reason"] == "stopped"]
    # Reading these is what checks them.
    _ = history.submitted_jobs, history.stops, history.accounts
    yield from (missing(n) for n in expected if not (history.campaign.folder / n).exists())

    # The tasks of a script record its submission themselves, with no list of jobs.
    ours = [n for n, submission in history.submissions.items() if submission["submitter"]]
    for folder, numbers in (SUBMISSIONS, ours), (ALLOCATIONS, history.allocations):
        removed = (n for n in numbers if was_removed(history.campaign.store, folder, n))
        yield from (missing(second_part(folder, number)) for number in removed)
