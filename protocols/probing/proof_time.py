"""Estimate from probes how long the proof will take."""

from __future__ import annotations

from collections.abc import Sequence

from .choices import Choices
from .memory import case_of
from .records import WORST_CASE, ProbeResult
from .timings import Timings, rollout_growth

_STEPS = 2.3  # a proof has two, and the first is 30% slower


def proof_length(
    choices: Choices, results: Sequence[ProbeResult], timings: Timings, hopeful: bool = False
) -> float:
    """The seconds of a proof's start, steps and worst case, at the fastest splits so far.

    Where only a part of the batch was generated, the rest is a guess, and with `hopeful` a low one.
    """
    job, rollout_seconds = choices.job, timings.rollout_seconds()
    start_seconds = job["seconds_to_start"]
    if timings.rollouts:
        # Before it probed, the start-up had generated its small batch. A proof does not.
        start_seconds = max(start_seconds / 4, start_seconds - timings.rollouts[0][1])
        if hopeful:
            rollout_seconds /= rollout_growth(job["step_prompts"] / timings.rollouts[-1][0]) ** 0.5
    worst_seconds = timings.sync_seconds()
    step_seconds = rollout_seconds + timings.sync_seconds()
    for stage in choices.stages:
        worst = [r for r in results if (r["stage"], r["batch"]) == (stage, WORST_CASE)]
        worst_seconds += max((each["seconds"] or 0 for each in worst), default=0)
        step_seconds += max((each["moving_seconds"] for each in worst), default=0)
        timed = filter(None, (timings.working(stage, split) for split in timings.logs[stage]))
        guesses = (_whole_step(choices, each) for each in worst if each["seconds"])
        step_seconds += min([each.seconds for each in timed] or guesses, default=0)
    return start_seconds + _STEPS * step_seconds + worst_seconds


def _whole_step(choices: Choices, result: ProbeResult) -> float:
    """Scale a worst case, which is two full micro batches, to the tokens of a step."""
    stage, split, _, response_tokens = case_of(choices, result)
    tokens = 2 * choices.tokens(stage, split or choices.launched[stage], response_tokens)
    working = max(0, (result["seconds"] or 0) - result["moving_seconds"])
    return working * choices.job["step_sequences"][stage] * choices.mean_tokens / tokens
