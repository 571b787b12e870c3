"""Apply a run's settings to a user's own script, as it composes verl's config and starts Ray.

RLVRAM_SCRIPT holds the orders, which launch/trainers/verl/script_orders.py writes.
"""

from __future__ import annotations

import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Any

from rlvram_evidence import append_event
from rlvram_patches import Function, Patch, Patches

from rlvram_verl import columns, job_columns, script_settings
from rlvram_verl.changed_keys import changed_keys
from rlvram_verl.own_files import protect_own_files, refuse_stale_files
from rlvram_verl.probing import loop, seam
from rlvram_verl.script_guard import TRAINER_MODULES, Guard
from rlvram_verl.script_record import Record, plain_config
from rlvram_verl.script_settings import ABSENT, select

_LAUNCHED = "RLVRAM_SCRIPT_APPLIED"  # inherited by all that verl and Ray start
_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray merges the runtime environment in it with init's
_INSTALLERS = ("py_executable", "pip", "uv")
_CONTAINERS = ("container", "image_uri")


class Launch:
    """Applies the settings in a process that the script started, if that is verl's entry point."""

    def __init__(self, orders: dict[str, Any], record: Record, guard: Guard) -> None:
        self.orders, self.record, self.guard = orders, record, guard
        self.config: Any = None
        self.why_no_probes = ""

    def follow_hydra(self, hydra: ModuleType) -> None:
        original = hydra.Hydra.run

        def run(
            app: Any, config_name: str, task_function: Function, overrides: list[str], **more: Any
        ) -> Any:
            def compose(given: list[str]) -> Any:
                return app.compose_config(config_name, given, hydra.RunMode.RUN)

            own = compose(overrides)
            config = plain_config(own)
            del config["hydra"]  # Hydra's own section, which the task never sees
            if script_settings.is_for_training(config):
                overrides = [*overrides, *self.start(own, config, overrides, compose)]
                task_function = self.watched(task_function)
            return original(app, config_name, task_function, overrides, **more)

        def multirun(*_: Any, **__: Any) -> None:
            self.record.refuse("The script asks Hydra for a multirun. Give it one set of values.")

        hydra.Hydra.run, hydra.Hydra.multirun = run, multirun

    def start(
        self, own: Any, config: dict[str, Any], script_overrides: list[str], compose: Function
    ) -> list[str]:
        """Record the start, and return our overrides. `config` is the script's `own`, resolved."""
        from omegaconf import OmegaConf

        self.record.refuse_in_walkthrough()
        if self.record.path.exists():
            self.record.refuse("The script starts verl more than once. Keep one launch.")
        restore_variables(self.orders)
        release = written = OmegaConf.to_container(own)
        if any(override.startswith(("+", "~")) for override in script_overrides):
            release = OmegaConf.to_container(
                compose(script_settings.config_file_overrides(script_overrides))
            )
        try:
            for_run = script_settings.run_settings(self.orders, config, release)
            for_columns = columns.choose(self.orders["columns"], written, release)
            for_probes = self._for_probes(config, written, release)
        except ValueError as error:
            self.record.refuse(str(error))
        settings = for_columns | for_run
        # These stay out of the recorded settings, since verl may move or drop such a key.
        protections = script_settings.protections(self.orders, config)
        asked, outputs = self.orders["overrides"], self.orders["outputs"]
        wanted = compose([*script_overrides, *asked]) if asked else own
        places = script_settings.hydra_outputs(OmegaConf.to_container(wanted.hydra), outputs)
        places |= script_settings.kept_inputs(wanted, protections | settings)
        for key, value in (protections | places).items():
            if value == f"{outputs}/{key}":
                folder = value if key.endswith(("dir", "folder")) else outputs
                Path(folder).mkdir(parents=True, exist_ok=True)
        ours = [*_forced(protections | settings), *asked, *_forced(places)]
        changed = changed_keys(written, for_columns)
        self.record.add(
            "started",
            script_overrides=script_overrides,
            overrides=ours,
            settings=settings,
            columns={
                key: {
                    "value": value,
                    "existed": select(config, key) is not ABSENT,
                    "changed": key in changed,
                }
                for key, value in for_columns.items()
            },
            old_loop=script_settings.has_old_loop(release),
            **script_settings.own_duties(config),
            **for_probes,
        )
        os.environ[_LAUNCHED] = "1"
        return ours

    def _for_probes(self, config: dict[str, Any], written: Any, release: Any) -> dict[str, Any]:
        """Note for a probing start-up what only the config shows, before verl resolves it."""
        if "probe" not in self.orders:
            return {}
        self.why_no_probes = seam.why_no_seam(config, release)
        if self.why_no_probes:
            return {}
        return {"job": job_columns.job_facts(self.orders["columns"], written, release)}

    def watched(self, task: Function) -> Function:
        """Wrap Hydra's task to record how it ends, since a pipe may hide the exit code."""

        def run_task(config: Any) -> Any:
            self.config, failed, result = config, True, None
            self.record.add_config(plain_config(config))
            try:
                if self.why_no_probes:  # so Ray need not even start
                    loop.write(
                        self.orders["probe"]["log"], "unavailable", {"reason": self.why_no_probes}
                    )
                else:
                    result = task(config)
                failed = False
            except SystemExit as ending:
                failed = bool(ending.code)
                raise
            except Exception as error:
                failed = not self.guard.is_stop(error)
                if failed:
                    raise
            finally:
                self.record.add("ended", failed=failed)
            return result

        return run_task

    def follow_ray(self, ray: Any) -> None:
        """Make ray.init start the run's own Ray."""
        original, orders, record = ray.init, self.orders, self.record

        def init(address: Any = None, **options: Any) -> Any:
            if ray.is_initialized():
                return original(address, **options)
            record.refuse_in_walkthrough()
            restore_variables(orders)
            os.environ[_LAUNCHED] = "1"
            if self.config is not None:  # the entry point may have changed it
                self.guard.admit(self.config)
            given = {name: value for name, value in options.items() if value is not None}
            given["runtime_env"] = _for_workers(given.get("runtime_env", {}), orders, record)
            if job := json.loads(os.environ.get(_JOB_CONFIG, "{}")):
                job["runtime_env"] = _for_workers(job.get("runtime_env") or {}, orders, record)
                os.environ[_JOB_CONFIG] = json.dumps(job)
            options = orders["ray_defaults"] | given | orders["ray"]
            if "verl" not in sys.modules and "hydra" not in sys.modules:
                # This process is not verl, so the other nodes must go on waiting for the launch.
                return ray._private.worker.init(**options)
            context = original(**options)
            # Ray's workers must load the hook, since the trainer runs in one of them.
            has_hook = ray.remote(num_cpus=0)(lambda: "rlvram_verl.install" in sys.modules)
            if not ray.get(has_hook.remote()):
                record.refuse(
                    "Ray's workers start without rlvram's hook. Remove any sitecustomize.py from "
                    "the working_dir and py_modules of Ray's runtime environment."
                )
            return context

        ray.init = init


def _forced(values: dict[str, Any]) -> list[str]:
    return [f"++{key}={_spell(value)}" for key, value in values.items()]


def _spell(value: Any) -> str:
    """Format a value for an override, so that Hydra reads back the same value."""
    from hydra.core.override_parser.types import Quote, QuotedString

    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, str):
        return str(QuotedString(value, Quote.single).with_quotes())
    return "null" if value is None else repr(value)


def apply_to_script(patches: Patches, orders: dict[str, Any]) -> None:
    """Install a trial's patches. They protect the user's files, so a failure ends the process."""
    record = Record(orders)
    refuse_stale_files(record.refuse)
    # Only the launch has the second variable. An allowed command may change what it likes.
    is_verl = _LAUNCHED in os.environ or "RLVRAM_SCRIPT_STALE" in os.environ
    if is_verl and orders.get("campaign_started_at"):
        protect_own_files(orders["campaign_started_at"], record.refuse)
    guard = Guard(orders, record)

    def require(module_name: str, patch: Patch) -> None:
        def refuse(error: Exception) -> None:
            record.refuse(
                f"{module_name} is not as in any release that rlvram knows ({error!r}), so a "
                "trial cannot be kept from your files. Use `rlvram measure` on the real job."
            )

        patches.on_import(module_name, patch, refuse)

    for module_name in TRAINER_MODULES:
        require(module_name, guard.guard_trainers)
    require("verl.utils.tracking", guard.guard_logger)
    require("verl.single_controller.ray.base", guard.guard_workers)
    if "probe" in orders:
        loop.probe_in_first_step(patches, orders, guard.stop)
    if _LAUNCHED not in os.environ:
        launch = Launch(orders, record, guard)
        require("hydra._internal.hydra", launch.follow_hydra)
        require("ray", launch.follow_ray)


def restore_variables(orders: dict[str, Any]) -> None:
    """Undo what the entry point changed in this process's variables, which workers inherit."""
    for name in list(os.environ):
        if name in orders["rivals"] or any(fnmatchcase(name, each) for each in orders["unset"]):
            del os.environ[name]
    os.environ.update(orders["variables"])
    for name, (ours, separator) in orders["lists"].items():
        os.environ[name] = _ours_first(ours, os.environ.get(name, ""), separator)


def _ours_first(ours: str, entries: str, separator: str) -> str:
    if (entries + separator).startswith(ours + separator):
        return entries
    return ours + separator + entries if entries else ours


def _for_workers(runtime: Any, orders: dict[str, Any], record: Record) -> dict[str, Any]:
    """Remove from a runtime environment whatever installs, or replaces the run's variables."""
    runtime = dict(runtime)
    if any(runtime.get(name) for name in _CONTAINERS):
        record.refuse(
            "Ray's runtime environment starts workers in a container, where rlvram's hook is not. "
            "Name the container in the site file instead."
        )
    conda = runtime.get("conda")
    names_an_environment = isinstance(conda, str) and not conda.endswith((".yml", ".yaml"))
    for name in _INSTALLERS if names_an_environment else (*_INSTALLERS, "conda"):
        if runtime.pop(name, None):
            note = f"A trial installs nothing, so {name} was left out of Ray's runtime environment."
            append_event({"note": note})
    variables = dict(runtime.get("env_vars") or {})
    for name in [*orders["variables"], *orders["rivals"], *orders["unset"]]:
        variables.pop(name, None)
    for name, (ours, separator) in orders["lists"].items():
        if name in variables:
            variables[name] = _ours_first(ours, variables[name], separator)
    return {**runtime, "env_vars": variables}
