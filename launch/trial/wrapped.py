"""Replace a script's wrappers in a trial, keeping their variables, folder and container."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...shell.trial.words import has_option, values_of
from ...shell.trial.wrappers import Wrapped, parse_export, ray_job_variables
from .orders import RefusalError

# Other wrappers are dropped: they write files, detach, or ask for what the run already has.
_RUN_AS_WRITTEN = ("env", "nice", "ionice", "numactl", "taskset", "timeout", "xargs")
_FIRST_TASK = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0")


@dataclass
class Replacement:
    """What runs in place of a wrapper: `env VARIABLES WORDS COMMAND`, in `folder`."""

    words: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    folder: str | None = None
    skipped: list[str] = field(default_factory=list)  # what it would have installed


def replacement_of(
    wrapped: Wrapped, environment: dict[str, str], find: Callable[[str], Path], is_allowed: bool
) -> Replacement:
    """Replace a wrapper other than a container. `find` resolves a path that the script names."""
    name, prefix = wrapped.name, wrapped.prefix
    if name == "srun":
        return Replacement(folder=wrapped.folder)
    if name == "ray job submit":
        return _ray_job(wrapped, environment, find)
    if name == "uv run":
        return Replacement(prefix) if is_allowed else _uv_project(wrapped, environment, find)
    if name == "conda run":
        return Replacement([*prefix[:2], "--no-capture-output", *prefix[2:]])
    if name == "pixi run":
        return Replacement([*prefix[:2], "--as-is", *prefix[2:]])
    return Replacement(prefix if name in _RUN_AS_WRITTEN or name.endswith(" run") else [])


def exported_by_srun(wrapped: Wrapped, environment: dict[str, str]) -> dict[str, str]:
    """Work out the variables that `srun` would give its first task."""
    export = parse_export(wrapped.export)
    kept = {name: value for name, value in environment.items() if export.passes_on(name)}
    return kept | _FIRST_TASK | export.values


def ray_report(command: str, nodes: int, gpus: int) -> str:
    """Imitate `ray status` or `ray list` for the run's Ray, since a script may wait for it."""
    if command == "list":
        return "\n".join(f"{rank} ALIVE" for rank in range(nodes))
    active = "".join(f" 1 node_{rank}\n" for rank in range(nodes))
    return f"Active:\n{active}Resources\nUsage:\n 0.0/{gpus}.0 GPU"


def _ray_job(
    wrapped: Wrapped, environment: dict[str, str], find: Callable[[str], Path]
) -> Replacement:
    """Apply a Ray job's runtime environment. verl reads its working folder in place."""
    runtime = _runtime_environment(wrapped, find)
    if others := runtime.keys() & {"container", "image_uri"}:
        fix = "name the image as `container` in the site file, and leave it out there."
        raise RefusalError(f"The Ray job's runtime environment has `{min(others)}`.", fix)
    folder = wrapped.folder or runtime.get("working_dir")
    places = [str(each) for each in (folder, *runtime.get("py_modules", ())) if each]
    if packed := [each for each in places if re.search(r"://|\.(zip|whl)\Z", each)]:
        fix = "unpack it, and give the Ray job that folder."
        raise RefusalError(f"The Ray job takes its code from {packed[0]}.", fix)
    variables = ray_job_variables(runtime, environment)
    search_path = [str(find(each).parent) for each in runtime.get("py_modules", ())]
    search_path += [str(find(folder))] if folder else []
    if search_path:
        own = variables.get("PYTHONPATH", environment.get("PYTHONPATH"))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*search_path, own]))
    conda, words = runtime.get("conda"), list[str]()
    if isinstance(conda, str) and not conda.endswith((".yml", ".yaml")):
        words = ["conda", "run", "--no-capture-output", "-p" if "/" in conda else "-n", conda]
    installs = [key for key in ("pip", "uv", "conda") if runtime.get(key)]
    skipped = [f"Ray's runtime environment, {key}: {runtime[key]}" for key in installs if not words]
    return Replacement(words, variables | wrapped.variables, folder, skipped)


def _runtime_environment(wrapped: Wrapped, find: Callable[[str], Path]) -> dict[str, Any]:
    import yaml

    runtime: Any = {}
    try:
        for name in values_of(wrapped.options, "--runtime-env"):
            runtime = yaml.safe_load(find(name).read_bytes()) or {}
        for text in values_of(wrapped.options, "--runtime-env-json"):
            runtime = json.loads(text)
        if not isinstance(dict(runtime).get("env_vars") or {}, dict):
            raise TypeError("env_vars is not a mapping.")
        return dict(runtime)
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        cause = f"The Ray job's runtime environment cannot be read: {error}"
        raise RefusalError(cause, "correct --runtime-env or --runtime-env-json.") from None


def _uv_project(
    wrapped: Wrapped, environment: dict[str, str], find: Callable[[str], Path]
) -> Replacement:
    """Activate the project's environment in place of `uv run`, which would install into it."""
    options = wrapped.options
    fix = "add --allow 'uv run' (in a protocol, script_allow), which lets uv install in each trial."
    if values_of(options, "-w --with --with-editable --with-requirements --isolated --env-file"):
        raise RefusalError("`uv run` is asked for more than the project's environment.", fix)
    start = find(wrapped.folder or ".").joinpath(*values_of(options, "--project"))
    projects = [each for each in (start, *start.parents) if (each / "pyproject.toml").is_file()]
    if not projects or has_option(options, "--no-project --active"):
        return Replacement(folder=wrapped.folder)
    name = environment.get("UV_PROJECT_ENVIRONMENT", ".venv")
    for project in projects:  # a workspace's environment is at its root
        if (project / name / "bin").is_dir():
            search_path = f"{project / name / 'bin'}{os.pathsep}{environment.get('PATH', '')}"
            return Replacement(
                [], {"VIRTUAL_ENV": str(project / name), "PATH": search_path}, wrapped.folder
            )
    cause = f"`uv run` would first install {projects[0] / name}, which is not there."
    raise RefusalError(cause, f"run `uv sync` once, or {fix}")


@dataclass(frozen=True)
class Place:
    """Where a gated shell runs: on the node, by default, or in the script's own container."""

    container: list[str] = field(default_factory=list)  # the command that enters the container
    folder: str = ""  # that command's working folder
    variables: dict[str, str] = field(default_factory=dict)  # the variables that it needs
    binds: list[tuple[Path, Path]] = field(default_factory=list)  # on the node, and inside

    def on_node(self, path: Path) -> Path:
        """Translate an absolute path in this place to the real path on the node."""
        for outside, inside in sorted(self.binds, key=lambda bind: -len(bind[1].parts)):
            if inside in (path, *path.parents):
                return Path(os.path.realpath(outside / path.relative_to(inside)))
        return Path(os.path.realpath(path))


def container_place(
    wrapped: Wrapped, folder: str, environment: dict[str, str], shared: list[str]
) -> Place:
    """Adapt the script's Apptainer command: bind `shared`, and keep its image read-only."""
    *words, image = wrapped.prefix
    is_overlay = False
    for at, word in enumerate(words):
        if word in ("-w", "--writable"):
            words[at] = "--writable-tmpfs"
        elif is_overlay or word.startswith("--overlay="):
            words[at] = ",".join(re.sub(r"(:r[ow])?\Z", ":ro", x, count=1) for x in word.split(","))
        is_overlay = word in ("-o", "--overlay")
    for path in shared:
        quoted = path.replace('"', '""')  # --mount reads CSV
        words += ["--mount", f'type=bind,"source={quoted}","destination={quoted}"']
    lists = values_of(wrapped.options, "-B --bind")
    lists += [environment.get(f"{name}_BIND", "") for name in ("APPTAINER", "SINGULARITY")]
    specs = [spec.split(":") for text in lists for spec in text.split(",") if spec]
    binds = [
        (Path(folder, spec[0]), Path(folder, spec[1] if spec[1:] else spec[0])) for spec in specs
    ]
    needed = ("APPTAINER", "SINGULARITY", "PATH")
    variables = {name: value for name, value in environment.items() if name.startswith(needed)}
    return Place([*words, image], folder, variables, binds)
