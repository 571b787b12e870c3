"""Check that every file is as it was written, and that the campaign kept to its protocol."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from ...protocols.errors import Problem
from ...protocols.planning.plan import plan_claims
from ...protocols.planning.seals import seal_problems
from ...protocols.vocabulary import Reason
from ..store import records
from ..store.campaign import CONFIGURATIONS, HEADER, PLAN, RESTORE
from ..store.files import hash_run_files, is_litter, numbered
from ..store.history import CLOCK_SKEW_SECONDS, History
from ..store.records import ALLOCATIONS, STOPS, SUBMISSIONS, claim_folder, claim_record, run_folder
from ..store.two_part import SECOND_PARTS, second_part, stand_in, was_removed
from .costs import AllocationCost, least_gpu_seconds

_SERIES = (SUBMISSIONS, ALLOCATIONS, STOPS, records.ACCOUNTING, records.CHOICES, records.INPUTS)
_FOLDERS = (records.CLAIMS, records.LOGS, records.WORK, *_SERIES)
TOP_LEVEL_RECORDS = (HEADER, PLAN, CONFIGURATIONS, *_FOLDERS)


def edited(name: str) -> Problem:
    return Problem(name, "is not as it was written: edited, cut short or swapped.", RESTORE)


def missing(name: str) -> Problem:
    return Problem(name, "is missing.", RESTORE)


def extra(name: str) -> Problem:
    return Problem(name, "is extra: rlvram did not write it.", "move it out of the campaign.")


def run_file_problems(history: History, run: str) -> list[Problem]:
    files = (records.RESULT, records.IDLE_AFTER, records.EXIT, records.LAUNCH)
    names = [f"{run}/{file}" for file in files]
    result, _, ended, _ = map(history.read, names)
    problems = [edited(name) for name in names if name in history.broken]
    if ended:
        problems += changed_files(history.campaign.folder, run, ended["files"])
    elif result and f"{run}/{records.EXIT}" not in history.broken:
        problems.append(missing(f"{run}/{records.EXIT}"))
    return problems


def changed_files(root: Path, run: str, recorded: dict[str, str]) -> list[Problem]:
    problems, found = [], hash_run_files(root / run)
    for name in sorted(recorded.keys() | found.keys()):
        if recorded.get(name) != found.get(name):
            fault = extra if name not in recorded else missing if name not in found else edited
            problems.append(fault(f"{run}/{name}"))
    return problems


def claim_problems(history: History) -> Iterator[tuple[int, Reason, Problem]]:
    """The problems that void a claim's labels, each with its index and the slots' new reason."""
    store, takers = history.store, defaultdict(set)
    # List the folder once: looking up each untaken claim would list it again at every miss.
    unrecorded = set(store.numbers(records.CLAIMS)) - history.claims.keys()
    for number in history.ends:
        for index in history.claims_at_end(number):
            takers[index].add(number)
    followed = {choice["claim"] for choice in list(history.choices.values())[:-1]}
    for claim in history.plan.claims:
        index, name = claim.index, claim_record(claim.index)
        has_run = index in followed or (index in unrecorded and store.names(run_folder(index, 0)))
        if taken := history.claims.get(index):
            takers[index].add(taken["allocation"])
        elif index in history.claims:
            yield index, Reason.EVIDENCE_CHANGED, edited(name)
        # Read again, as it may have been taken since the snapshot.
        elif (takers[index] or has_run) and not history.read(name):
            yield index, Reason.EVIDENCE_CHANGED, missing(name)
        if len(takers[index]) > 1:
            numbers = " and ".join(map(str, sorted(takers[index])))
            cause = f"was run twice, by allocations {numbers}: its first records were removed."
            problem = Problem(claim_folder(index), cause, "use a new campaign.")
            yield index, Reason.RAN_TWICE, problem


def campaign_problems(history: History, allocations: list[AllocationCost]) -> Iterator[Problem]:
    plan = history.campaign.sealed_plan
    yield from _layout_problems(history)
    yield from _reference_problems(history)
    yield from seal_problems(plan)
    if plan_claims(plan.protocol, plan.configurations.values()) != plan.claims:
        yield Problem(PLAN, "is not the plan that the protocol gives.", RESTORE)
    cap = plan.protocol.resource_cap
    if (most := most_at_once(history)) > cap.max_concurrent_allocations:
        cause = f"is {cap.max_concurrent_allocations}, but {most} allocations ran at once."
        yield Problem("resource_cap.max_concurrent_allocations", cause)
    if (hours := least_gpu_seconds(allocations) / 3600) > cap.maximum_reserved_gpu_hours + 1e-9:
        cause = f"is {cap.maximum_reserved_gpu_hours:g}, but the allocations used {hours:.4g}."
        yield Problem("resource_cap.maximum_reserved_gpu_hours", cause)
    yield from map(edited, sorted(history.broken))


def unrelated_files(history: History) -> list[str]:
    """The files at the top of the folder that are not records, such as a saved report."""
    known = {*TOP_LEVEL_RECORDS, history.campaign.header["protocol_file"]}
    return [n for n in history.store.names("") if n not in known and not is_litter(n)]


def most_at_once(history: History) -> int:
    """The most allocations that held a claim at one time."""
    firsts = (history.claims[indices[0]] for indices in history.claims_by_allocation.values())
    taken = {claim["allocation"]: claim["after_seconds"] for claim in firsts if claim}
    ended = taken.keys() & history.allocations.keys() & history.ends.keys()
    one_clock = len({history.allocations[number]["process"]["boot"] for number in ended}) == 1
    changes = []
    for number in ended:
        allocation, end = history.allocations[number], history.ends[number]
        start = allocation["started_monotonic"] if one_clock else allocation["started_at"]
        last = max(taken[number], end["seconds"] - (0 if one_clock else CLOCK_SKEW_SECONDS))
        changes += [(start + taken[number], 1), (start + last, -1)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


def _layout_problems(history: History) -> Iterator[Problem]:
    # The folders are listed first, as a search may choose and begin an open slot at any time.
    store, claim_names = history.store, history.store.names(records.CLAIMS)
    claims = history.campaign.plan.claims

    def extras(folder: str, names: list[str], known: set[str]) -> Iterator[Problem]:
        paths = (f"{folder}/{name}" for name in names if not is_litter(name))
        return (extra(path) for path in paths if path not in known)

    for folder in _SERIES:
        names, numbers = store.names(folder), store.numbers(folder)
        known = {numbered(folder, number) for number in numbers}
        if folder in SECOND_PARTS:
            known |= {second_part(folder, number) for number in numbers}
            known |= {stand_in(folder, number) for number in (*numbers, len(numbers) + 1)}
        yield from extras(folder, names, known)
        absent = set(range(1, len(numbers) + 1)) - set(numbers)
        yield from (missing(numbered(folder, number)) for number in sorted(absent))
    planned = {claim_folder(claim.index) for claim in claims}
    yield from extras(records.CLAIMS, claim_names, planned)
    begun = set(store.numbers(records.CLAIMS))
    for claim in (claim for claim in claims if claim.index in begun):
        folder = claim_folder(claim.index)
        runs = {run_folder(claim.index, position) for position in range(len(claim.runs))}
        ranks = range(history.plan.protocol.allocation_nodes)
        runs = {records.node_folder(run, rank) for run in runs for rank in ranks}
        yield from extras(folder, store.names(folder), {claim_record(claim.index), *runs})


def _reference_problems(history: History) -> Iterator[Problem]:
    """Records that are missing although another record refers to them."""
    expected = [numbered(ALLOCATIONS, c["allocation"]) for c in history.claims.values() if c]
    submissions = (allocation["submission"] for allocation in history.allocations.values())
    expected += [numbered(SUBMISSIONS, number) for number in submissions if number]
    expected += [name for end in history.ends.values() for name in end["records"]]
    if any(end["reason"] == Reason.STOPPED for end in history.ends.values()):
        expected.append(numbered(STOPS, 1))
    # Reading these is what checks them.
    _ = history.submitted_jobs, history.stops, history.accounts
    for number in history.store.numbers(records.INPUTS):
        history.read(numbered(records.INPUTS, number))
    yield from (missing(n) for n in expected if not history.store.exists(n))

    # The tasks of a script record its submission themselves, with no list of jobs.
    ours = [n for n, submission in history.submissions.items() if submission["submitter"]]
    for folder, numbers in (SUBMISSIONS, ours), (ALLOCATIONS, history.allocations):
        removed = (n for n in numbers if was_removed(history.store, folder, n))
        yield from (missing(second_part(folder, number)) for number in removed)
