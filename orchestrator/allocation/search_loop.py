"""A search inside one allocation: ask the design for a slot, run it, and tell it the result.

The design is told through the records alone. So the loop holds nothing that a kill could lose, and
another allocation goes on exactly where this one ended.
"""

from functools import partial

from ...protocols import timing
from ...protocols.errors import InputError, Problem
from ...protocols.vocabulary import Label, Reason
from ...results.search.state import SearchState
from ...results.store import records
from ...results.store.campaign import RESTORE
from ..nodes.run import Run
from ..nodes.session import AllocationEndsError, NodeSession
from ..run_context import RunOrders
from ..turns import choose, remove_save, remove_saves, search_state
from .steps import TAKEN, AllocationSteps


def run_search(steps: AllocationSteps, node: NodeSession) -> None:
    """Run slots until the search is over. Raises AllocationEndsError if the job must end first."""
    while True:
        ready = steps.check_readiness(node)
        choice, orders, seconds_left = _ask(steps)
        steps.take(orders.claim, ready.devices, seconds_left)
        try:
            steps.do_run(node, orders, ready.idle, partial(_judge, steps))
        finally:
            remove_save(steps.campaign, choice)
        if not _goes_on(steps):
            return


def _ask(steps: AllocationSteps) -> tuple[records.Choice, RunOrders, float | None]:
    """Record the next choice. Returns it, its run's orders, and any deadline's seconds left."""
    protocol, state = steps.campaign.sealed_plan.protocol, _state(steps)
    if state.is_over:
        raise AllocationEndsError(Reason.NOT_NEEDED, "The search has ended.")
    if state.is_running:
        raise AllocationEndsError(Reason.ALREADY_TAKEN, TAKEN)
    remove_saves(state)  # a killed allocation's trainer is gone by now, as the GPUs are idle
    seconds_left, deadline = _time_left(steps, state)
    try:
        choice = choose(state, seconds_left)
    except FileExistsError:
        raise AllocationEndsError(Reason.ALREADY_TAKEN, TAKEN) from None
    if choice is None:
        raise _out_of_time(steps, state)
    probe_orders = choice.get("probe_orders")
    if state.pending_claim is not None:
        probe_orders = state.probe_orders(len(state.choices), seconds_left)
    orders = RunOrders(choice["claim"], purpose=choice["purpose"], probe_orders=probe_orders)
    if seconds_left is not None and seconds_left < protocol.resource_cap.payload_timeout_seconds:
        orders = orders._replace(timeout_seconds=seconds_left, deadline=deadline)
    return choice, orders, seconds_left


def _judge(steps: AllocationSteps, run: Run, result: records.RunResult) -> None:
    """Say so if the run lacked time, and stop the search if later runs would fail as it did."""
    from . import earlier_runs, time_advice  # they load numpy, which a run has loaded by now

    if result["reason"] == Reason.TIMEOUT and steps.campaign.sealed_plan.one_allocation:
        steps.time_note = time_advice.after_timeout(run)
        steps.say(f"  {steps.time_note}")
    if result["state"] != Label.UNRESOLVED or _follows_a_sound_run(steps, run):
        return
    cause = earlier_runs.set_up_failure(steps.campaign, run, result)
    if not cause and (cause := earlier_runs.repeated_failure(steps.campaign, run.folder, result)):
        following = _state(steps).next_choice(None)
        if following and following.get("replaces"):
            return  # a spare slot will show whether the fault lasts
    if cause:
        steps.stop_campaign(cause)


def _follows_a_sound_run(steps: AllocationSteps, run: Run) -> bool:
    """Whether a new candidate failed just after another completed, so that the set-up works."""
    earlier = [each.result for each in _state(steps).runs[:-1]]
    is_new = all(each.configuration_id != run.configuration_id for each in earlier)
    return is_new and bool(earlier) and earlier[-1].reason == Reason.COMPLETED


def _goes_on(steps: AllocationSteps) -> bool:
    """Whether this job is to do another run. It decides before the checks, as they take time."""
    state, submission = _state(steps), steps.own["submission"]
    if state.wanted_claim is None:
        return False
    steps.wanted = state.wanted_claim
    steps.require_claim_open()
    if submission and steps.campaign.store.exists(records.finish_order(submission)):
        return False
    try:
        seconds_left, _ = _time_left(steps, state)
    except AllocationEndsError:
        if steps.campaign.sealed_plan.one_allocation:
            raise
        return False  # the next job in the queue goes on
    if state.pending_claim is None and state.next_choice(seconds_left) is None:
        raise _out_of_time(steps, state)
    return True


def _time_left(steps: AllocationSteps, state: SearchState) -> tuple[float | None, str | None]:
    """The seconds that the next run has, and the limit that says so. Raises if they are too few.

    A search without `one_allocation` has further jobs in the queue, and so no deadline.
    """
    if not steps.campaign.sealed_plan.one_allocation:
        steps.deadline.require_time_for_a_whole_run()
        return None, None
    seconds_left, deadline = steps.deadline.left_for_a_run()
    if seconds_left < timing.SHORTEST_RUN_SECONDS:
        raise _out_of_time(steps, state)
    return seconds_left, deadline


def _out_of_time(steps: AllocationSteps, state: SearchState) -> AllocationEndsError:
    from . import time_advice

    seconds_left, deadline = steps.deadline.left_for_a_run()
    # A run that the deadline has just cut off tells best how long it needs.
    if not (steps.taken and steps.time_note and state.runs[-1].result.reason == deadline):
        steps.time_note = time_advice.before_run(state.conclusion(), seconds_left, deadline)
    return AllocationEndsError(deadline, steps.time_note)


def _state(steps: AllocationSteps) -> SearchState:
    state = search_state(steps.campaign, between_runs=steps.number)
    if state is None or not state.is_intact:
        cause = "has lost a record of its choices, or has a damaged one."
        raise InputError(Problem(str(steps.campaign.folder), cause, RESTORE))
    return state
