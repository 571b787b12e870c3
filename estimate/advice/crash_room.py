"""Whether other settings hold at the length caps: the memory model, corrected by a crash.

The crash shows that its place needed more than the GPU, whatever the model estimates. The steps
that passed show that the other places held, whatever it estimates for those.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ..calibration.bounds import ceiling
from ..calibration.stored import PUBLISHED_CALIBRATION
from ..memory.case import Case
from ..memory.fsdp import Instant
from ..memory.moments import Moments, demand, startup_check_mib
from ..memory.roles import has_reference_pass
from ..memory.volumes import Volumes, volumes
from .changes import Change, changed
from .crash import STARTUP, UNSTATED_LACK, WITH_BUDGET, Crash, Place
from .remedy import WITHOUT_CACHE_MIB

# torch returns its free blocks before it fails, so a change that only frees those saves nothing.
_CONSTANTS = PUBLISHED_CALIBRATION[0]._replace(cached_share=0)
_UNPROVEN_RESERVE = 0.05  # of the GPU, for the model's error at a place that has not held yet
_SYNC = (Place.GATHER, Place.WAKE)
_FORWARD = (Place.ACTOR_LOGPROB, Place.REFERENCE_LOGPROB, Place.CRITIC_VALUES)
_TRAINING = (
    *(Place.REWARD, *_FORWARD),
    *(Place.CRITIC_STATE, Place.CRITIC_UPDATE, Place.ACTOR_STATE, Place.ACTOR_UPDATE),
)


class Need(NamedTuple):
    """What one GPU holds at one place."""

    mib: float
    activations_mib: float = 0  # the part that grows with the tokens of a micro batch


def needs(case: Case, apart: Collection[Place], is_cautious: bool = False) -> dict[Place, Need]:
    """The memory model's demand at each place that the run has.

    The model has one figure for all the passes without gradients, and one for a whole update.
    A place gets a figure of its own only if it is to be told `apart`.
    """

    def modelled(each: Case) -> tuple[Volumes, Moments]:
        sizes = ceiling(each, _CONSTANTS).sizes if is_cautious else volumes(each)
        return sizes, demand(each, sizes, _CONSTANTS)

    def activations_mib(*passes: Mapping[str, Instant]) -> float:
        return max((each.activations for x in passes for each in x.values()), default=0)

    def forward(sizes: Volumes, moments: Moments) -> Need:
        roles = sizes.actor, sizes.reference, sizes.critic
        return Need(moments.logprob, activations_mib(*(role.forward for role in roles)))

    sizes, moments = modelled(case)
    engine = sizes.engine
    cache_mib = max(engine.kv_cache, engine.kv_needed)
    found = {
        Place.LOAD: Need(moments.load),
        Place.FREE_CHECK: Need(startup_check_mib(case, sizes)),
        Place.ENGINE_LOAD: Need(moments.start - cache_mib + engine.prefill),
        # Stated so that it passes the margin limit exactly when the cache is too small.
        Place.CACHE: Need(case.margin_limit_mib + engine.kv_needed - engine.kv_cache),
        Place.START: Need(moments.start),
        Place.GATHER: Need(moments.gather),
        Place.WAKE: Need(moments.wake),
        Place.ROLLOUT: Need(moments.rollout),
        Place.REWARD: Need(moments.reward, activations_mib(sizes.scorer.forward)),
    }
    scoring = [Place.ACTOR_LOGPROB]
    if has_reference_pass(case):
        scoring.append(Place.REFERENCE_LOGPROB)
    if moments.critic:
        scoring.append(Place.CRITIC_VALUES)
    for place in scoring:
        alone = modelled(_with_only(place, case)) if place in apart else (sizes, moments)
        found[place] = forward(*alone)
    if Place.ACTOR_STATE in apart or Place.CRITIC_STATE in apart:
        _, empty = modelled(with_lengths(case, 1, 1))
        found |= {Place.CRITIC_STATE: Need(empty.critic), Place.ACTOR_STATE: Need(empty.update)}
    found[Place.CRITIC_UPDATE] = Need(moments.critic, activations_mib(sizes.critic.update))
    found[Place.ACTOR_UPDATE] = Need(moments.update, activations_mib(sizes.actor.update))
    return {place: need for place, need in found.items() if need.mib}


def _with_only(place: Place, case: Case) -> Case:
    """The case in which the other passes without gradients take as little as they can."""
    budgets: dict[Place, dict[str, Any]] = {
        Place.ACTOR_LOGPROB: {"logprob_token_cap": 1},
        Place.REFERENCE_LOGPROB: {"ref_token_cap": 1},
        Place.CRITIC_VALUES: {"critic": {"forward_token_cap": 1}} if case.stack.critic else {},
    }
    return changed(case, (Change(stack=budgets[each]) for each in _FORWARD if each != place))


def with_lengths(case: Case, prompt_tokens: int, response_tokens: int) -> Case:
    """The case in which every prompt and response has this length."""
    return case.with_columns(
        max_prompt_length=prompt_tokens,
        mean_prompt_tokens=prompt_tokens,
        longest_prompt_tokens=prompt_tokens,
        max_response_length=response_tokens,
        mean_response_tokens=response_tokens,
    )


class Room:
    """Judges changes to the case that crashed."""

    def __init__(self, crash: Crash, case: Case) -> None:
        self._crash, row = crash, case.row
        if crash.lengths:
            last = crash.lengths[-1]
            case = case.with_columns(
                mean_prompt_tokens=last.mean_prompt
                and min(last.mean_prompt, row.max_prompt_length),
                mean_response_tokens=min(last.mean_response, row.max_response_length),
            )
        # Only the last steps were as long as the one that failed.
        case = case.with_columns(total_training_steps=2 if crash.steps_done else 1)
        self._before = needs(case, [crash.place])
        self.knows_the_place = crash.place in self._before
        self._failed = self._before.get(crash.place, Need(0))
        self._blamed = {crash.place}
        if crash.place in _SYNC:  # a traceback does not say how much of the engine was awake
            self._blamed.add(fuller := max(_SYNC, key=self._before.__getitem__))
            self._failed = self._before[fuller]
        lacking_mib = crash.figures.lacking_mib
        if lacking_mib is None:
            lacking_mib = UNSTATED_LACK * case.capacity_mib
        self.least_mib = case.capacity_mib + lacking_mib  # what the failed place really needed
        self.estimate_mib = self._failed.mib
        self._to_save_mib = self.least_mib - case.margin_limit_mib
        self._average: dict[Place, Need] = {}  # in the longest step that passed
        if crash.has_run_steadily and crash.lengths:
            step = max(crash.lengths, key=lambda each: each.mean_sequence)
            lengths = math.ceil(step.mean_prompt or 1), math.ceil(step.mean_response)
            self._average = needs(with_lengths(case, *lengths), [crash.place])

    def lacking_mib(self, case: Case, is_cautious: bool) -> float:
        """How far all places are above the margin limit at the caps. It is 0 if they hold."""
        row, apart = case.row, [self._crash.place]
        case = with_lengths(case, row.max_prompt_length, row.max_response_length)
        case = case.with_columns(total_training_steps=max(2, row.total_training_steps))
        expected, total = needs(case, apart), 0.0
        for place, need in (needs(case, apart, is_cautious) if is_cautious else expected).items():
            excess = need.mib + self._unexplained_mib(place, need) - case.margin_limit_mib
            is_proven = place in (Place.CACHE, self._crash.place) or self._crash.has_passed(place)
            if is_cautious and not is_proven:
                excess += _UNPROVEN_RESERVE * case.capacity_mib
            if place in expected:
                excess = min(excess, self._beyond_what_held_mib(place, expected[place]))
            if excess > 0:
                total += excess + (WITHOUT_CACHE_MIB if place == Place.CACHE else 0)
        return total

    def _beyond_what_held_mib(self, place: Place, need: Need) -> float:
        """Whatever the model says, a place holds if it needs no more than when it passed."""
        # The figure of the other passes without gradients includes the one that failed.
        includes_failure = place in _FORWARD and self._crash.place in _FORWARD
        if place not in self._blamed and not includes_failure:
            has_held = place in self._before and self._crash.has_passed(place)
            return need.mib - self._before[place].mib if has_held else math.inf
        # This place held only just, so it must now need clearly less than an average batch did.
        if (held := self._average.get(place)) is None:
            return math.inf
        return max(
            need.mib - held.mib + self._to_save_mib, need.activations_mib - held.activations_mib
        )

    def _unexplained_mib(self, place: Place, need: Need) -> float:
        """What the crash shows that the model misses at this place."""
        if place not in self._blamed and not self._shares_the_cause(place):
            return 0
        before = self._before[place] if place in self._blamed else self._failed
        # It may be a fixed amount or grow with the activations, so take whichever is more.
        growth = need.activations_mib / before.activations_mib if before.activations_mib else 1
        return max(0, self.least_mib - before.mib) * max(1, growth)

    def _shares_the_cause(self, place: Place) -> bool:
        failed = self._crash.place
        if Place.CACHE in (place, failed):
            return False  # the cache is a part of the engine's budget, and not of the GPU
        if self._crash.figures.has_company or failed in STARTUP:
            return True  # whatever took that memory is still there later
        return place in (_TRAINING if failed in _TRAINING else WITH_BUDGET)
