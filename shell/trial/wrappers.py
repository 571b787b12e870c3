"""Recognise wrappers, such as `srun` and `env`, and find the command that each one starts."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .words import Options, has_option, leading_options, program_name, values_of

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=", re.ASCII)
_SRUN = """
    -A -B -b -C -c -D -d -e -G -i -J -L -M -m -N -n -o -p -q -r -S -T -t -W -w -x --account --chdir
    --constraint --container-image --container-mounts --container-name --container-workdir
    --cpu-bind --cpus-per-gpu --cpus-per-task --distribution --environment --error --exclude
    --export --gpu-bind --gpus --gpus-per-node --gpus-per-task --gres --hint --input --job-name
    --jobid --mem --mem-per-cpu --mem-per-gpu --mpi --nodelist --nodes --ntasks --ntasks-per-node
    --open-mode --output --partition --qos --relative --reservation --time --wait
    --comment --cores-per-socket --cpu-freq --gpu-freq --gres-flags --mail-type --mail-user
    --mem-bind --network --ntasks-per-gpu --ntasks-per-socket --prefer --signal --task-prolog
    --threads-per-core --tmp
"""
_RAY_JOB = """
    --address --entrypoint-label-selector --entrypoint-memory --entrypoint-num-cpus
    --entrypoint-num-gpus --entrypoint-resources --headers --job-id --log-color --log-style
    --metadata-json --runtime-env --runtime-env-json --submission-id --verify --working-dir
"""
_APPTAINER = """
    -B -H -o -S -W --add-caps --bind --cpus --cwd --dns --drop-caps --env --env-file --home
    --hostname --memory --mount --network --no-mount --overlay --pwd --scratch --security --workdir
"""
_UV = """
    -p -w --cache-dir --config-file --directory --env-file --extra --extra-index-url --group --index
    --index-strategy --index-url --no-extra --no-group --only-group --package --project --python
    --with --with-editable --with-requirements
"""
_CONDA = "-n -p -r --name --prefix --root-prefix --cwd"
# Wrapper -> (its options that take a value, the number of its operands before the command).
_WRAPPERS = {
    "env": ("-u -C -S --unset --chdir --split-string", 0),
    "nohup": ("", 0),
    "setsid": ("", 0),
    "time": ("-f -o --format --output", 0),
    "timeout": ("-k -s --kill-after --signal", 1),
    "nice": ("-n --adjustment", 0),
    "ionice": ("-c -n --class --classdata", 0),
    "stdbuf": ("-i -o -e", 0),
    "unbuffer": ("", 0),
    "numactl": ("-C -N -i -m -p --cpunodebind --interleave --membind --physcpubind", 0),
    "taskset": ("", 1),
    "xargs": ("-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs", 0),
    "srun": (_SRUN, 0),
    "ray symmetric-run": ("", 0),
    "ray job submit": (_RAY_JOB, 0),
    "nsys profile": ("-o -t -w -f -c -d -y -x --output --trace --force-overwrite", 0),
    "uv run": (_UV, 0),
    **dict.fromkeys(("conda run", "mamba run", "micromamba run"), (_CONDA, 0)),
    **dict.fromkeys(("poetry run", "pdm run"), ("", 0)),
    "pixi run": ("-e --environment --manifest-path", 0),
    **{
        f"{runtime} {verb}": (_APPTAINER, 1)
        for runtime in ("apptainer", "singularity")
        for verb in ("exec", "run")
    },
}
_LEADING_WORDS = {name.split()[0]: len(name.split()) for name in _WRAPPERS}
_END_WITH_DASHES = ("ray job submit", "ray symmetric-run")


@dataclass(frozen=True)
class Wrapped:
    """A wrapper such as `srun -N1`, and the command that it starts."""

    name: str  # such as "env" or "ray job submit"
    prefix: list[str]  # all its words before the command
    options: Options
    variables: dict[str, str]  # from NAME=VALUE before the command
    command: list[str]

    @property
    def is_container(self) -> bool:
        return self.name.startswith(("apptainer", "singularity"))

    @property
    def is_hidden(self) -> bool:
        """Whether its options keep a trial from starting the command as the wrapper would."""
        if self.name == "srun":
            return any(
                name.startswith(("--container", "--environment")) for name, _ in self.options
            )
        if self.name == "env":
            return has_option(self.options, "-S --split-string")
        return self.name == "taskset" and has_option(self.options, "-p --pid")

    @property
    def folder(self) -> str | None:
        """Where the command starts, if an option says so."""
        names = "--chdir --working-dir --directory --cwd --pwd"
        names += {"env": " -C", "srun": " -D"}.get(self.name, "")
        return next(reversed(values_of(self.options, names)), None)

    @property
    def export(self) -> str:
        """The value of `srun --export`. Any other wrapper counts as passing on all variables."""
        lists = values_of(self.options, "--export") if self.name == "srun" else []
        return ",".join(lists or ["ALL"])


class Export(NamedTuple):
    """The value of Slurm's --export: the names that it lists, and the values that it sets."""

    names: list[str]
    values: dict[str, str]

    def passes_on(self, variable: str) -> bool:
        """Whether a task inherits a variable. Slurm's own, and those a trial needs, always stay."""
        is_kept = variable.startswith(("SLURM", "RLVRAM_")) or variable == "PATH"
        return is_kept or variable in self.names or "ALL" in map(str.upper, self.names)


def parse_export(text: str) -> Export:
    entries = text.split(",")
    pairs = (entry.partition("=") for entry in entries if _ASSIGNMENT.match(entry))
    names = [entry for entry in entries if not _ASSIGNMENT.match(entry)]
    return Export(names, {name: value for name, _, value in pairs})


def ray_job_variables(runtime: Mapping[str, Any], inherited: Mapping[str, str]) -> dict[str, str]:
    """Expand the env_vars of a Ray job's runtime environment as Ray does."""
    written, expanded = runtime.get("env_vars"), dict[str, str]()
    known = ChainMap(expanded, dict(inherited))  # a value may use the ones before it

    def value_of(found: re.Match[str]) -> str:
        is_dropped_if_unset = re.fullmatch(r"\$\{[A-Z0-9_]+\}", found[0])
        return known.get(found[1] or found[2], "" if is_dropped_if_unset else found[0])

    for name, value in written.items() if isinstance(written, dict) else ():
        expanded[str(name)] = re.sub(r"\$\{(\w+)\}|\$(\w+)", value_of, str(value))
    return expanded


def unwrap(words: Sequence[str]) -> Wrapped | None:
    """Split a wrapper from its command. None if it is no wrapper, or has no command."""
    program, rest = program_name(words[0]), list(words[1:])
    if program not in _LEADING_WORDS:
        return None
    options = Options()
    if _LEADING_WORDS[program] > 1:  # such as `uv -v run`
        options, rest = leading_options(rest, "--project --directory --logging-level")
    size = 1 if rest[:1] == ["symmetric-run"] else _LEADING_WORDS[program] - 1
    name, rest = " ".join([program, *rest[:size]]), rest[size:]
    if name not in _WRAPPERS:
        return None
    valued, operands = _WRAPPERS[name]
    own, command = leading_options(rest, valued)
    if name in _END_WITH_DASHES and "--" in rest:
        command = rest[rest.index("--") + 1 :]
    command = command[1:] if name == "env" and command[:1] == ["-"] else command[operands:]
    variables = {}
    while name in ("env", "ray job submit") and command and _ASSIGNMENT.match(command[0]):
        variable, _, value = command.pop(0).partition("=")
        variables[variable] = value
    prefix = list(words[: len(words) - len(command)])
    if name == "uv run" and command and has_option(own, "-m --module"):
        command = ["python", "-m", *command]
    elif name == "uv run" and command and command[0].endswith(".py"):
        command = ["python", *command]
    return Wrapped(name, prefix, [*options, *own], variables, command) if command else None


def innermost(words: Sequence[str]) -> list[str]:
    """The command inside all its wrappers."""
    while wrapped := unwrap(words):
        words = wrapped.command
    return list(words)
