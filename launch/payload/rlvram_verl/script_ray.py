"""Start a script's Ray as the run's own, whatever options its entry point gives."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from rlvram_evidence import append_event

from rlvram_verl.script_record import Record

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # Ray merges the runtime environment in it with init's
_INSTALLERS = ("py_executable", "pip", "uv")
_CONTAINERS = ("container", "image_uri")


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


def keep_ray_private(
    ray: Any, orders: dict[str, Any], record: Record, before: Callable[[], None]
) -> None:
    """Make ray.init start the run's own Ray, and call `before` ahead of each start."""
    original = ray.init

    def init(address: Any = None, **options: Any) -> Any:
        if ray.is_initialized():
            return original(address, **options)
        before()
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
        _check_workers(ray, record)
        return context

    ray.init = init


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


def _check_workers(ray: Any, record: Record) -> None:
    """Check that Ray's workers load the hook, since the trainer runs in one of them."""
    has_hook = ray.remote(num_cpus=0)(lambda: "rlvram_verl.install" in sys.modules)
    if not ray.get(has_hook.remote()):
        record.refuse(
            "Ray's workers start without rlvram's hook. Remove any sitecustomize.py from the "
            "working_dir and py_modules of Ray's runtime environment."
        )
