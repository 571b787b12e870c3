"""Let verl train only with the run's settings, in whichever process its trainer is built.

Every trainer passes at least one of three places: verl's trainer classes, its logger, and its
group of workers. A recipe that brings a trainer of its own still uses the last two.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from rlvram_patches import call_first

from rlvram_verl.script_record import Record, Steps, plain_config
from rlvram_verl.script_settings import ABSENT, TEST_FREQ, protections, select

TRAINER_MODULES = (
    "verl.trainer.ppo.ray_trainer",
    "verl.trainer.ppo.v1.trainer_base",
    "verl.trainer.ray_trainer",  # EasyR1's
)
_USE_CHECKPOINTS = ("fit", "_load_checkpoint", "_save_checkpoint")
_STOP = "rlvram ends the trial here, since its work is done."


class Guard:
    """Checks in one process that verl's config still has the run's settings."""

    def __init__(self, orders: dict[str, Any], record: Record) -> None:
        self.orders, self.record = orders, record
        self.has_admitted = False

    @functools.cached_property
    def started(self) -> dict[str, Any]:
        """The record of the settings that were applied. Without one, the process ends."""
        self.record.refuse_in_walkthrough()
        return self.record.first("started") or self.record.refuse(
            "verl was about to train without the run's settings, since its config did not come "
            "from hydra.main. Decorate the entry point with hydra.main, as verl's main_ppo does."
        )

    @functools.cached_property
    def steps(self) -> Steps:
        return Steps(self.orders, self.record, old_loop=self.started["old_loop"])

    def admit(self, config: Any) -> None:
        """Record a config that is about to be used, and refuse it unless it has all our values."""
        wanted, plain = self.started["settings"], plain_config(config)
        self.record.add_config(plain)
        self._require(plain, wanted)
        self.has_admitted = True

    def check_again(self, config: Any) -> None:
        """Check where a running trainer resumes, saves and logs. It may adjust its sizes."""
        wanted = self.started["settings"]
        self._require(
            plain_config(config), {k: wanted[k] for k in wanted if k.startswith("trainer.")}
        )

    def _require(self, config: dict[str, Any], wanted: dict[str, Any]) -> None:
        for key, value in (wanted | protections(self.orders, config)).items():
            found = select(config, key)
            if found != value and not (found is ABSENT and value is None):
                now = f"has no {key}" if found is ABSENT else f"has {key}={str(found)[:100]}"
                self.record.refuse(
                    f"After Hydra composed it, the config was changed and {now}, but the run needs "
                    f"{value}. Set that key in the script or its YAML, and not in the code."
                )

    def guard_trainers(self, module: ModuleType) -> None:
        for name, trainer in list(vars(module).items()):
            is_own = inspect.isclass(trainer) and trainer.__module__ == module.__name__
            if is_own and name.endswith("Trainer"):
                self._guard_construction(trainer)
                for method in vars(trainer).keys() & _USE_CHECKPOINTS:
                    call_first(trainer, method, lambda own, *_, **__: self.check_again(own.config))

    def _guard_construction(self, trainer: Any) -> None:
        original = trainer.__init__

        @functools.wraps(original)
        def construct(instance: Any, *args: Any, **options: Any) -> None:
            self.admit(options.get("config", args[0] if args else None))
            original(instance, *args, **options)
            asked = self.orders["settings"]
            validates = asked["trainer.val_before_train"] or asked[TEST_FREQ] > 0
            if self.started["old_loop"] and not validates:
                instance.val_reward_fn = None  # no key turns its first or last validation off

        trainer.__init__ = construct

    def guard_logger(self, tracking: ModuleType) -> None:
        """Turn off trackers, and record the steps: old releases lack or buffer the file logger."""
        construct, log = tracking.Tracking.__init__, tracking.Tracking.log
        signature = inspect.signature(construct)
        if "default_backend" not in signature.parameters:
            raise TypeError("Tracking has no default_backend")

        @functools.wraps(construct)
        def construct_without_trackers(*args: Any, **options: Any) -> None:
            call = signature.bind(*args, **options)
            asked = call.arguments.get("default_backend", "console")
            is_chosen = "trainer.logger" in self.orders["replaced"] and not isinstance(asked, str)
            backends = [name for name in asked if name != "file"] if is_chosen else ["console"]
            call.arguments["default_backend"] = backends
            construct(*call.args, **call.kwargs)
            config = plain_config(call.arguments.get("config"))
            if self.started and "trainer" in config:
                if not self.has_admitted:
                    self.record.add_config(config)
                self.check_again(config)

        @functools.wraps(log)
        def log_and_record(logger: Any, data: Any, step: Any, *args: Any, **options: Any) -> None:
            log(logger, data, step, *args, **options)
            if self.steps.add(data, int(step)):
                self.stop()

        tracking.Tracking.__init__ = construct_without_trackers
        tracking.Tracking.log = log_and_record

    def stop(self) -> NoReturn:
        """End the trainer from inside, so that the run still exits with 0."""
        self.record.add("stopped")
        raise RuntimeError(_STOP)

    def is_stop(self, error: Exception) -> bool:
        """Whether this is the error by which `stop` ends a trainer. Ray may have wrapped it."""
        return _STOP in str(error) and self.record.first("stopped") is not None

    def guard_workers(self, base: ModuleType) -> None:
        call_first(base.RayWorkerGroup, "__init__", lambda *_, **__: self.started)
        call_first(base.RayWorkerGroup, "execute_all_async", self._check_save)

    def _check_save(self, _: Any, method_name: str, /, *args: Any, **options: Any) -> None:
        """Refuse to save a checkpoint outside the run's folder, wherever the path came from."""
        if not method_name.endswith("save_checkpoint"):
            return
        ours = (self.orders["settings"]["trainer.default_local_dir"], self.orders["outputs"])
        for path in _paths([*args, *options.values()]):
            if not any(Path(path).resolve().is_relative_to(Path(own).resolve()) for own in ours):
                self.record.refuse(
                    f"The trainer was about to save a checkpoint in {path}, outside the run's "
                    "folder. Make it save under trainer.default_local_dir."
                )


def _paths(values: Any) -> Iterator[str]:
    """Yield the paths among a call's arguments, each of which is a list over the workers."""
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _paths(value)
        elif isinstance(value, Path) or (isinstance(value, str) and "/" in value):
            yield str(value)
