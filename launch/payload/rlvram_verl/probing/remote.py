"""Call the `Prober` of every worker process at once, and notice the first one that fails."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from typing import Any

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemoryError|\bMemoryError|(can't|cannot) allocate memory|bad_alloc"
    r"|_ALLOC_FAILED",
    re.IGNORECASE,
)
_GROUPS = ("actor_rollout_wg", "ref_policy_wg", "critic_wg")
_LOST_PEER_SECONDS = 2


def is_out_of_memory(text: str) -> bool:
    """Whether an error's text says so. The source lines in a traceback do not count."""
    return any(_OUT_OF_MEMORY.search(line) for line in text.splitlines() if line[:1] != " ")


class WorkerFailure(RuntimeError):
    """A worker's error, with its traceback as the message. The others may now wait forever."""

    @property
    def is_out_of_memory(self) -> bool:
        return is_out_of_memory(str(self))


def in_worker(process: Any, method: str, *args: Any) -> Any:
    """Call a method of this process's `Prober`. An error comes back as a `WorkerFailure`."""
    try:
        if not hasattr(process, "rlvram_prober"):
            from .worker import Prober

            process.rlvram_prober = Prober(process)
        return getattr(process.rlvram_prober, method)(*args)
    except Exception:
        return WorkerFailure(traceback.format_exc())


class RayWorkers:
    """The processes of a trainer's worker groups. Several roles usually share each process."""

    def __init__(self, trainer: Any) -> None:
        groups = [group for name in _GROUPS if (group := getattr(trainer, name, None))]
        found = {each._actor_id: each for group in groups for each in group.workers}
        self.processes: Sequence[Any] = list(found.values())

    def call(self, method: str, *args: Any) -> list[Any]:
        """Give each worker's answer. Raises `WorkerFailure` without waiting for stranded ones."""
        import ray

        calls = [each.__ray_call__.remote(in_worker, method, *args) for each in self.processes]
        waiting = calls
        while waiting:
            (done,), waiting = ray.wait(waiting)
            if isinstance(failure := _answer(done), WorkerFailure):
                # A rank that only lost its peer can report before the one that ran out of memory.
                ended, _ = ray.wait(calls, num_returns=len(calls), timeout=_LOST_PEER_SECONDS)
                failures = [each for each in map(_answer, ended) if isinstance(each, WorkerFailure)]
                raise next((each for each in failures if each.is_out_of_memory), failure)
        return [_answer(call) for call in calls]


def _answer(call: Any) -> Any:
    import ray

    try:
        return ray.get(call)
    except ray.exceptions.RayError as error:  # the process died
        return WorkerFailure(f"{type(error).__name__}: {error}")
