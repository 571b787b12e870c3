"""What a log shows of a run that ran out of GPU memory: where, by how much, and what had held."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from ...frameworks.verl.release_keys import LISTED, all_keys, keys_of
from ...frameworks.verl.releases import NEWEST, Release, verl_release
from ...frameworks.verl.settings.values import Values
from ...frameworks.verl.stack import Stack
from ...frameworks.verl.which_release import is_whole_config
from ...protocols.configuration import Configuration
from ...protocols.vocabulary import Stage
from ...results.logs import memory_figures
from ...results.logs.gpu_memory import has_company
from ...results.logs.log_rule import Situation, Work
from ..past_runs import PastRun, RunReader


class Place(Enum):
    """A point at which a run can lack GPU memory. The values are words for a sentence."""

    LOAD = "loading the models"
    FREE_CHECK = "the engine's check of free memory"
    ENGINE_LOAD = "loading the engine"
    CACHE = "the KV cache"
    START = "the engine's start"
    GATHER = "the weight sync"
    WAKE = "the engine's wake-up"
    ROLLOUT = "the rollout"
    REWARD = "the reward model's pass"
    ACTOR_LOGPROB = "the actor's log-probabilities"
    REFERENCE_LOGPROB = "the reference's log-probabilities"
    CRITIC_VALUES = "the critic's values"
    CRITIC_STATE = "the critic's weights and optimizer"
    CRITIC_UPDATE = "the critic's update"
    ACTOR_STATE = "the actor's weights and optimizer"
    ACTOR_UPDATE = "the actor's update"


STARTUP = (Place.LOAD, Place.FREE_CHECK, Place.ENGINE_LOAD, Place.CACHE, Place.START)
WITH_BUDGET = (Place.FREE_CHECK, Place.START, Place.WAKE, Place.ROLLOUT)  # the engine holds it all
UNSTATED_LACK = 0.05  # of the GPU, if the error gives no sizes
_BY_CODE = {
    "budget_not_free": Place.FREE_CHECK,
    "cache_too_small": Place.CACHE,
    "token_pool_full": Place.CACHE,
    "engine_weights": Place.ENGINE_LOAD,
    "engine_warm_up": Place.START,
    "graph_capture": Place.START,
    "engine_wake_up": Place.WAKE,
}
_BY_WORK: dict[Work | None, Place] = {
    Work.BUILDING_ACTOR: Place.LOAD,
    Work.PROFILING: Place.ENGINE_LOAD,
    Work.LOADING_ENGINE: Place.ENGINE_LOAD,
    Work.GRAPH_CAPTURE: Place.START,
    Work.REWARD_MODEL: Place.REWARD,
    Work.CRITIC_VALUES: Place.CRITIC_VALUES,
    Work.CRITIC_STATE: Place.CRITIC_STATE,
    Work.CRITIC_UPDATE: Place.CRITIC_UPDATE,
    Work.OPTIMIZER: Place.ACTOR_STATE,
    Work.RELOADING: Place.ACTOR_STATE,
}
_BY_STAGE: dict[str | None, Place] = {
    Stage.ROLLOUT: Place.ROLLOUT,
    Stage.VALIDATION: Place.ROLLOUT,
    Stage.ACTOR_LOGPROB: Place.ACTOR_LOGPROB,
    Stage.REFERENCE_LOGPROB: Place.REFERENCE_LOGPROB,
    Stage.ACTOR_UPDATE: Place.ACTOR_UPDATE,
}
_RUN_START = b"'actor_rollout_ref':"  # the first key of the config that verl prints
_START_BYTES = _END_BYTES = 2 * 2**20
_STEPS_THAT_PROVE = 2  # the optimizer's state exists only from the second step


def failed_place(code: str, situation: Situation) -> Place | None:
    """None if the traceback does not tell, or if what it shows is not modelled."""
    if code in _BY_CODE:
        return _BY_CODE[code]
    if situation.stage == Stage.CHECKPOINT or situation.work is Work.BROADCASTING_STATE:
        return None
    if (
        situation.stage == Stage.WEIGHT_SYNC
    ):  # it also reloads weights, and calls the engine's loader
        return Place.GATHER
    return _BY_WORK.get(situation.work) or _BY_STAGE.get(situation.stage)


class Figures(NamedTuple):
    """The error's own sizes, in MiB. Those that it does not give are None."""

    total_mib: float | None  # CUDA's total
    lacking_mib: float | None  # the request, less what was free. The pass may have needed more
    unallocated_mib: float | None  # reserved by torch, in pieces too small for the request
    has_company: bool  # other processes held more than the run explains

    @classmethod
    def of(cls, situation: Situation) -> "Figures":
        line = situation.line
        lacking_gib = memory_figures.requested_gib(line) - memory_figures.free_gib(line)
        sizes = memory_figures.capacity_gib(line), lacking_gib, memory_figures.unallocated_gib(line)
        total, lacking, spare = (None if math.isnan(gib) else max(0, gib) * 1024 for gib in sizes)
        return cls(total or None, lacking, spare, has_company(situation))


class StepLengths(NamedTuple):
    """The real lengths of one finished step, in tokens."""

    step: int
    mean_prompt: float | None
    mean_response: float
    longest_response: float | None

    @property
    def mean_sequence(self) -> float:
        return (self.mean_prompt or 0) + self.mean_response


def read_crashed_run(log: Iterable[bytes]) -> PastRun | None:
    """Read a log's last run from its start and its end. The steps between would only take time."""
    reader, waiting, previous = RunReader(), deque[bytes](), b""
    start_left_bytes, waiting_bytes, has_gap = _START_BYTES, 0, False

    def catch_up() -> None:
        text = b"".join(waiting)
        # A line that the gap has cut is dropped.
        reader.feed(b"\n" + text.partition(b"\n")[2] if has_gap else text)
        waiting.clear()

    for chunk in log:
        if _RUN_START in (previous := previous[-len(_RUN_START) :] + chunk):
            start_left_bytes = _START_BYTES
        waiting.append(chunk)
        waiting_bytes += len(chunk)
        if start_left_bytes > 0:
            catch_up()
            start_left_bytes, waiting_bytes, has_gap = start_left_bytes - len(chunk), 0, False
        while waiting and waiting_bytes - len(waiting[0]) > _END_BYTES:
            waiting_bytes, has_gap = waiting_bytes - len(waiting.popleft()), True
    catch_up()
    return reader.run()


def step_lengths(run: PastRun) -> list[StepLengths]:
    return [
        StepLengths(step.number, step.prompts.mean_tokens or None, mean, step.responses.max_tokens)
        for step in run.steps
        if (mean := step.responses.mean_tokens)
    ]


@dataclass(frozen=True)
class Crash:
    """A failed run's settings and its evidence."""

    place: Place
    figures: Figures
    row: Configuration
    stack: Stack
    values: Values  # verl's keys, as the log shows them
    steps_done: int  # since the run started or resumed
    lengths: Sequence[StepLengths]

    @property
    def verl_version(self) -> str:
        return self.stack.release_choice.version or NEWEST

    @cached_property
    def release(self) -> Release:
        return verl_release(self.verl_version, self.stack.release_choice.changes)

    @cached_property
    def _shown_keys(self) -> set[str]:
        return self.values.given.keys() - self.values.added

    @cached_property
    def has_whole_config(self) -> bool:
        return is_whole_config(self._shown_keys, self.verl_version)

    @cached_property
    def possible_versions(self) -> list[str]:
        """The releases that would have run with the log's keys, oldest first."""
        if self.has_whole_config or self.stack.release_choice.named:
            return [self.verl_version]
        shown = self._shown_keys & all_keys()
        lacking = {version: len(shown - keys_of(version)) for version in LISTED}
        return [version for version in LISTED if lacking[version] == min(lacking.values())]

    def has_key(self, key: str) -> bool:
        """Whether the run's verl surely has the key. A whole config shows all that it has."""
        if key in self.values.given or self.has_whole_config:
            return key in self.values.given
        return all(key in keys_of(version) for version in self.possible_versions)

    @property
    def has_run_steadily(self) -> bool:
        """Whether every part of a step has passed with these settings."""
        return self.steps_done >= _STEPS_THAT_PROVE

    def has_passed(self, place: Place) -> bool:
        if place == self.place:
            return False
        return self.has_run_steadily or (place in STARTUP and self.place not in STARTUP)
