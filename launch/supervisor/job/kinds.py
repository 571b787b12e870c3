"""Classify the processes of a job by their command lines."""

import math
import re
from collections.abc import Sequence
from enum import Enum, auto
from itertools import takewhile
from pathlib import PurePath

from ....frameworks.verl.launch_signs import RUNNING_TRAINER
from ....shell.trial.words import is_python, python_call


class Kind(Enum):
    """The part that a process plays in a job."""

    SHELL = auto()  # starts other programs, and does no work itself
    TOOL = auto()  # such as sleep or tail
    SERVER = auto()
    RAY = auto()  # the daemons and workers of a Ray cluster
    REMOTE = auto()  # its work goes on outside our process tree, as with srun
    KNOWN_TRAINER = auto()  # its command line names a framework's trainer
    OTHER = auto()


WORKING_KINDS = (Kind.KNOWN_TRAINER, Kind.REMOTE, Kind.OTHER)  # the kinds that may be a trainer
_NAMES = {
    Kind.SHELL: r"(ba|da|z|k|c|tc)?sh|busybox|timeout|time|xargs|parallel|flock|unshare|strace|sudo"
    r"|uv|conda|(micro)?mamba|pixi|poetry|script|screen|SCREEN|tmux:?|starter(-suid)?"
    r"|[Aa]pptainer|[Ss]ingularity",
    Kind.TOOL: r"sleep|tail|tee|cat|[ef]?grep|sed|[gm]?awk|ts|date|ps|pgrep|pkill|watch|h?top"
    r"|vmstat|iostat|sar|(nvidia|rocm|amd)-smi|dcgmi|nvitop|gpustat|squashfuse\w*|fuse-overlayfs",
    Kind.SERVER: r"(ssh|gpg)-agent|sshd|redis-server|nginx|prometheus|grafana.*|etcd|socat"
    r"|tensorboard|[ug][vn]icorn|hypercorn|wandb-(core|service).*|gpu_stats"
    r"|nvidia-cuda-mps-\w+|nv-hostengine|(VLLM|sglang)::.*",
    Kind.RAY: r"raylet|gcs_server|ray::.*|ray-dashboard.*",
    Kind.REMOTE: r"srun|ssh|mpirun|mpiexec.*|pdsh|docker|podman",
}
_COMMANDS = {
    Kind.RAY: r"ray start\b|ray/(dashboard|autoscaler|_private|util/client)/\S+\.py\b"
    r"|ray\.util\.client\.server\b",
    Kind.SERVER: r"(vllm serve|trl vllm-serve|mlflow (server|ui)|wandb service)\b"
    r"|(vllm\.entrypoints|sglang\.launch_server|sglang_router|http\.server|tensorboard)\b"
    r"|jupyter[- ](lab|notebook|server)\b|ssh .*-\w*N\b"
    r"|from multiprocessing\.(resource_tracker|forkserver) import\b",
}
_DURATION = re.compile(r"(\d+(?:\.\d*)?)([smhd]?)")
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def kind_of(words: Sequence[str]) -> Kind:
    name, line = program_name(words), " ".join(_without_interpreter(words))
    named = next((kind for kind, names in _NAMES.items() if re.fullmatch(names, name)), Kind.OTHER)
    if named not in (Kind.OTHER, Kind.REMOTE):
        return named
    if (_is_python(words) or named is Kind.REMOTE) and RUNNING_TRAINER.search(line):
        return Kind.KNOWN_TRAINER
    # srun's command comes after its options. Of several commands, any may be the trainer.
    is_one_remote_command = named is Kind.REMOTE and not re.search(r"[;&|\n]", line)
    before = r"(.*[ /])?" if is_one_remote_command else r"(\S*/)?"
    served = (kind for kind, text in _COMMANDS.items() if re.match(f"{before}({text})", line))
    return next(served, named)


def program_name(words: Sequence[str]) -> str:
    """The program's name, which for Python is that of its script or module."""
    first = words[:1] if is_inline_python(words) else _without_interpreter(words)[:1]
    return PurePath(first[0].partition(" ")[0]).name.lstrip("-") if first else ""


def _without_interpreter(words: Sequence[str]) -> Sequence[str]:
    """The command line without Python and its options."""
    if not _is_python(words):
        return words
    rest = python_call(words)[1]
    return (rest[1:] if rest[:1] in (["-m"], ["-c"]) else rest) or words


def _is_python(words: Sequence[str]) -> bool:
    return bool(words) and (is_python(words[0]) or words[0] == "pt_main_thread")  # torch's title


def time_limit_seconds(words: Sequence[str]) -> float:
    """The time limit of a `timeout` command. It is infinite for any other command."""
    if program_name(words) != "timeout":
        return math.inf
    own = takewhile(lambda word: re.match(r"[-\d]|[A-Z]+\d?$", word), words[1:])
    durations = [found for word in own if (found := _DURATION.fullmatch(word))]
    return float(durations[-1][1]) * _UNIT_SECONDS[durations[-1][2]] if durations else math.inf


def is_inline_python(words: Sequence[str]) -> bool:
    """Whether it is `python -c`, or Python that reads its code from a pipe."""
    return _is_python(words) and python_call(words)[1][:1] in ([], ["-"], ["-c"])


def is_ray_actor(words: Sequence[str]) -> bool:
    return bool(words) and words[0].startswith("ray::") and not words[0].startswith("ray::IDLE")


def is_ray_job(words: Sequence[str], parents_words: Sequence[str]) -> bool:
    """Whether it is the command of a `ray job submit`. Ray starts a watchdog loop beside it."""
    is_below_supervisor = bool(parents_words) and parents_words[0].startswith("ray::JobSupervisor")
    return is_below_supervisor and not any(word.startswith("while kill -s 0 ") for word in words)


def queues_a_ray_job(words: Sequence[str]) -> bool:
    return program_name(words) == "ray" and "submit" in words and "--no-wait" in words
