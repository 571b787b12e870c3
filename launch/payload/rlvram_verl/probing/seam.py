"""Find the place in verl's driver from which single stages can be run, or say why there is none.

The first step runs as it is, and the workers keep what each stage was given. After its last update
the rollout engine is still asleep, Adam's state exists, and whatever compiles has done so.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rlvram_patches import Patches, call_first

from rlvram_verl.script_record import plain_config
from rlvram_verl.script_settings import ABSENT, select
from rlvram_verl.stages import enter_stage

from .remote import RayWorkers
from .training import Runner

_TRAINERS = {
    "verl.trainer.ppo.ray_trainer": "RayPPOTrainer",
    "verl.trainer.ppo.v1.trainer_base": "PPOTrainer",
}
_FORWARD_PASSES = ("_compute_old_log_prob", "_compute_ref_log_prob", "_compute_values")
_UPDATES = ("_update_critic", "_update_actor")
_OLD = "The workers of verl before 0.8 cannot change a batch size while they run."
_ASYNCHRONOUS = "The trainer is asynchronous, so its stages do not take turns on the same GPUs."
_OWN_TRAINER = "The script has a trainer of its own, whose stages rlvram cannot call."


def why_no_seam(config: dict[str, Any], release: dict[str, Any] | None = None) -> str:
    """Say why a config rules probes out, if it does. `release` lacks a script's added keys."""
    is_new = select(config, "actor_rollout_ref.rollout.checkpoint_engine") is not ABSENT
    if not is_new or select(release, "trainer.use_legacy_worker_impl") is not ABSENT:
        return _OLD
    is_v1 = select(config, "trainer.use_v1") is True
    if (
        (is_v1 and select(config, "trainer.v1.trainer_mode") not in ("sync", ABSENT))
        or select(config, "actor_rollout_ref.hybrid_engine") is False
        or select(config, "async_training") is not ABSENT
    ):
        return _ASYNCHRONOUS
    return ""


class Seam:
    """Follows the first step of the trainer in this process. It calls one of its two callbacks."""

    def __init__(
        self,
        on_ready: Callable[[Runner], None],
        on_unavailable: Callable[[str], None],
        *,
        keeps_all_rows: bool,
    ) -> None:
        self.on_ready, self.on_unavailable = on_ready, on_unavailable
        self.keeps_all_rows = keeps_all_rows
        self.has_trainer = self.is_over = False
        self.workers: RayWorkers | None = None
        self.processes: list[Any] = []

    def follow(self, trainer_class: Any) -> None:
        def construct(trainer: Any, *args: Any, **options: Any) -> None:
            self.has_trainer = True
            config = plain_config(options.get("config", args[0] if args else None))
            if reason := why_no_seam(config):
                self.give_up(reason)
            elif not all(hasattr(trainer_class, name) for name in (*_FORWARD_PASSES, *_UPDATES)):
                self.give_up(_OLD)
            elif any(getattr(type(trainer), n) is not getattr(trainer_class, n) for n in _UPDATES):
                self.give_up(_OWN_TRAINER)

        call_first(trainer_class, "__init__", construct)
        for name in (*_FORWARD_PASSES, *_UPDATES):
            if hasattr(trainer_class, name):
                call_first(trainer_class, name, lambda trainer, *_, **__: self.record(trainer))
                if name in _UPDATES:
                    setattr(trainer_class, name, self._then_finish(trainer_class, name))

    def _then_finish(self, trainer_class: Any, name: str) -> Callable[..., Any]:
        update = getattr(trainer_class, name)

        @functools.wraps(update)
        def update_and_finish(trainer: Any, *args: Any, **options: Any) -> Any:
            output = update(trainer, *args, **options)
            if self.is_over:
                return output
            if name == "_update_actor":
                self.finish(trainer)
            elif trainer.config.trainer.critic_warmup > trainer.global_steps:
                enter_stage("actor_update")  # the job will reach it, though this step would not
                trainer._update_actor(*args, **options)
            return output

        return update_and_finish

    def record(self, trainer: Any) -> None:
        if self.is_over or self.workers:
            return
        try:
            self.workers = RayWorkers(trainer)
            self.processes = self.workers.call("start_recording", self.keeps_all_rows)
        except Exception as error:
            self.give_up(surprise(error))

    def finish(self, trainer: Any) -> None:
        try:
            assert self.workers
            seen = self.workers.call("stop_recording", self.processes)
            runner = Runner(trainer, self.workers, seen)
        except Exception as error:
            self.give_up(surprise(error))
            return
        if "actor_update" not in runner.stages:
            self.give_up("The script has workers of its own, whose stages rlvram cannot call.")
            return
        self.is_over = True
        self.on_ready(runner)

    def give_up(self, reason: str) -> None:
        if not self.is_over:
            self.is_over = True
            self.on_unavailable(reason)

    def check_workers(self, *_: Any, **__: Any) -> None:
        if not self.has_trainer:
            self.give_up(_OWN_TRAINER)

    def check_step(self, _: Any, data: Any, *__: Any, **___: Any) -> None:
        if "timing_s/step" in data:  # a whole step has passed without verl's own update
            self.give_up(_OWN_TRAINER)


def surprise(error: Exception) -> str:
    return f"verl's workers are not as expected ({last_line(error)})."


def last_line(error: Exception) -> str:
    """Give an error in one line. A worker's is a whole traceback."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [repr(error)]
    return next((line for line in lines[::-1] if "Error: " in line), lines[-1]).strip()[:500]


def follow_trainer(
    patches: Patches,
    on_ready: Callable[[Runner], None],
    on_unavailable: Callable[[str], None],
    *,
    keeps_all_rows: bool = False,
) -> None:
    """Call `on_ready` after the first step's updates, or `on_unavailable` with the reason why not.

    Only a replay of the real batch needs `keeps_all_rows`.
    """
    seam = Seam(on_ready, on_unavailable, keeps_all_rows=keeps_all_rows)
    loss = "its stages cannot be probed"

    def follow(name: str, module: ModuleType) -> None:
        seam.follow(getattr(module, name))

    def follow_workers(base: ModuleType) -> None:
        call_first(base.RayWorkerGroup, "__init__", seam.check_workers)

    def follow_logger(tracking: ModuleType) -> None:
        call_first(tracking.Tracking, "log", seam.check_step)

    for module_name, class_name in _TRAINERS.items():
        patches.add(module_name, functools.partial(follow, class_name), loss)
    patches.add("verl.single_controller.ray.base", follow_workers, loss)
    patches.add("verl.utils.tracking", follow_logger, loss)
