"""Apply a run's settings to a user's own script, and record those that verl composed.

RLVRAM_SCRIPT holds the orders, which launch/trainers/verl/script_orders.py writes.
"""

import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from rlvram_evidence import append_line, configuration_error
from rlvram_patches import Function, Patches

_IN_TRAINER = "RLVRAM_SCRIPT_APPLIED"  # inherited by all that verl starts
_RESTARTED = "RLVRAM_SCRIPT_RESTARTED"


class ScriptRun:
    """One process that the script started. It may be verl's trainer, or prepare data."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self.orders = orders
        self.config: Any = None

    def record(self, event: str, **details: Any) -> None:
        append_line(self.orders["record"], {"event": event, **details})

    def refuse(self, cause: str) -> NoReturn:
        self.record("refused", cause=cause)
        configuration_error(cause)

    def follow_hydra(self, hydra: ModuleType) -> None:
        original = hydra.Hydra.run

        def run(app: Any, config_name: str, task_function: Function, overrides: list[str]) -> Any:
            own = app.compose_config(config_name, overrides, hydra.RunMode.RUN)
            if "actor_rollout_ref" not in own:
                return original(app, config_name, task_function, overrides)
            self.restore_variables()
            if Path(self.orders["record"]).exists():
                self.refuse("The script starts verl more than once.")
            applied = self.settings_for(own)
            ours = [f"++{key}={text}" for key, (_, text) in applied.items()]
            ours += self.orders["overrides"]
            values = {key: value for key, (value, _) in applied.items()}
            self.record("started", script_overrides=overrides, overrides=ours, settings=values)
            os.environ[_IN_TRAINER] = "1"
            return original(app, config_name, self.watched(task_function), [*overrides, *ours])

        hydra.Hydra.run = run
        hydra.Hydra.multirun = lambda *_, **__: self.refuse("The script asks Hydra for a multirun.")

    def settings_for(self, own: Any) -> dict[str, list[Any]]:
        """By key, the value and Hydra's spelling of it. `own` is the script's configuration."""
        from omegaconf import OmegaConf

        def is_set(key: str) -> bool:
            return OmegaConf.select(own, key, throw_on_resolution_failure=False) is not None

        where_set = {key: pair for key, pair in self.orders["where_set"].items() if is_set(key)}
        older = {} if is_set("trainer.use_v1") else self.orders["before_0_9"]
        return {**where_set, **older, **self.orders["always"]}

    def restore_variables(self) -> None:
        """CUDA and Ray read theirs as they are imported, so a change needs a fresh process."""
        fixed = self.orders["variables"]
        rivals = [os.environ.pop(name) for name in self.orders["rivals"] if name in os.environ]
        for name in list(os.environ):
            if any(fnmatchcase(name, pattern) for pattern in self.orders["unset"]):
                del os.environ[name]
        changed = rivals or any(os.environ.get(name) != value for name, value in fixed.items())
        os.environ.update(fixed)
        if changed and _RESTARTED not in os.environ:  # the entry point itself may change them
            os.environ[_RESTARTED] = "1"
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])

    def watched(self, task: Function) -> Function:
        """A pipe hides the exit code, so the ending is recorded too."""

        def run_task(config: Any) -> Any:
            self.config, failed = config, True
            self.record_config()
            try:
                result = task(config)
                failed = False
            except SystemExit as ending:
                failed = bool(ending.code)
                raise
            finally:
                self.record("ended", failed=failed)
            return result

        return run_task

    def record_config(self) -> None:
        import verl
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        config: Any
        try:
            config = OmegaConf.to_container(self.config, resolve=True)
        except OmegaConfBaseException:
            config = OmegaConf.to_container(self.config)
        plain = json.loads(json.dumps(config, default=str))
        self.record("composed", verl_version=verl.__version__, config=plain)

    def keep_ray_private(self, ray: Any) -> None:
        """An entry point of the user's may pass Ray other options than those in its config."""
        original = ray.init

        def init(_address: Any = None, **options: Any) -> Any:
            if self.config is None:
                self.refuse("The script starts Ray before Hydra has composed verl's settings.")
            self.record_config()  # the entry point may have changed it
            given = {name: value for name, value in options.items() if value is not None}
            given["runtime_env"] = self.workers_environment(given.get("runtime_env", {}))
            return original(**self.orders["ray_defaults"] | given | self.orders["ray"])

        ray.init = init

    def workers_environment(self, runtime: dict[str, Any]) -> dict[str, Any]:
        """Workers inherit this process's variables, unless Ray is told to replace them."""
        variables = dict(runtime.get("env_vars") or {})
        for name in [*self.orders["variables"], *self.orders["rivals"]]:
            variables.pop(name, None)
        for name, (ours, separator) in self.orders["lists"].items():
            if name in variables:
                variables[name] = separator.join(filter(None, [ours, variables[name]]))
        return {**runtime, "env_vars": variables}


def apply_to_script(patches: Patches) -> None:
    if "RLVRAM_SCRIPT" in os.environ and _IN_TRAINER not in os.environ:
        run = ScriptRun(json.loads(os.environ["RLVRAM_SCRIPT"]))
        patches.add("hydra._internal.hydra", run.follow_hydra, "the run's settings cannot apply")
        patches.add("ray", run.keep_ray_private, "Ray is not private", import_now=True)
