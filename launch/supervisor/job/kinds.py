"""What a process's command line says about its part in a job."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import PurePath


class Kind(Enum):
    """Anything but a shell is a program of the job, if only shells stand above it."""

    SHELL = auto()  # starts other programs, and does no work itself
    TOOL = auto()  # such as sleep or tail
    SERVER = auto()
    RAY = auto()  # the daemons and workers of a Ray cluster
    REMOTE = auto()  # its work goes on outside our process tree, as with srun
    VERL = auto()
    OTHER = auto()


WORKING_KINDS = (Kind.VERL, Kind.REMOTE, Kind.OTHER)  # those that may be a trainer
_NAMES = {
    Kind.SHELL: r"(ba|da|z|k|c|tc)?sh|busybox|timeout|time|xargs|parallel|flock|unshare|strace|sudo"
    r"|uv|conda|(micro)?mamba|pixi|poetry|script|screen|SCREEN|tmux:?|starter(-suid)?"
    r"|[Aa]pptainer|[Ss]ingularity",
    Kind.TOOL: r"sleep|tail|tee|cat|[ef]?grep|sed|[gm]?awk|ts|date|watch|h?top|vmstat|iostat|sar"
    r"|(nvidia|rocm|amd)-smi|dcgmi|nvitop|gpustat|squashfuse\w*|fuse-overlayfs",
    Kind.SERVER: r"(ssh|gpg)-agent|sshd|redis-server|nginx|prometheus|grafana.*|etcd|socat"
    r"|tensorboard|[ug][vn]icorn|hypercorn|jupyter.*|wandb-(core|service).*|gpu_stats"
    r"|nvidia-cuda-mps-\w+|nv-hostengine|(VLLM|sglang)::.*",
    Kind.RAY: r"raylet|gcs_server|ray::.*|ray-dashboard.*",
    Kind.REMOTE: r"srun|ssh|mpirun|mpiexec.*|pdsh|docker|podman",
}
_COMMANDS = {
    Kind.RAY: r"\bray start\b|/ray/(dashboard|autoscaler|_private|util/client)/\S+\.py\b"
    r"|-m ray\.util\.client\.server\b",
    Kind.SERVER: r"\b(vllm serve|trl vllm-serve|mlflow (server|ui)|wandb service)\b"
    r"|-m (vllm\.entrypoints|sglang\.launch_server|sglang_router|http\.server|uvicorn|tensorboard)"
    r"|\bmultiprocessing\.(resource_tracker|forkserver) import\b|^ssh .*-\w*N\b",
    Kind.VERL: r"(^| )(verl\.trainer\.\w+( |$)|\+*actor_rollout_ref\.)",
}
_PYTHON = re.compile(r"python[\d.]*|pt_main_thread")


def kind_of(words: Sequence[str]) -> Kind:
    name = program_name(words)
    named = next((kind for kind, names in _NAMES.items() if re.fullmatch(names, name)), Kind.OTHER)
    if named not in (Kind.OTHER, Kind.REMOTE):
        return named
    line = " ".join([PurePath(words[0]).name, *words[1:]]) if words else ""
    return next((kind for kind, text in _COMMANDS.items() if re.search(text, line)), named)


def program_name(words: Sequence[str]) -> str:
    """For Python, the name of its script or module."""
    name = PurePath(words[0].partition(" ")[0]).name.lstrip("-") if words else ""
    if not _PYTHON.fullmatch(name) or is_inline_python(words):
        return name
    return PurePath(next((word for word in words[1:] if word[:1] != "-"), name)).name


def is_inline_python(words: Sequence[str]) -> bool:
    """Whether it is `python -c`, or Python that reads its code from a pipe."""
    if not words or not _PYTHON.fullmatch(PurePath(words[0]).name):
        return False
    return next((word for word in words[1:] if word not in ("-u", "-B")), "-") in ("-c", "-")


def is_pool_worker(words: Sequence[str]) -> bool:
    """Whether multiprocessing started it. Its parent decides when and how it ends."""
    return "--multiprocessing-fork" in words


def is_ray_actor(words: Sequence[str]) -> bool:
    return bool(words) and words[0].startswith("ray::") and not words[0].startswith("ray::IDLE")


def starts_ray_jobs(words: Sequence[str]) -> bool:
    """Whether it is the Ray actor below which `ray job submit` runs its command."""
    return bool(words) and words[0].startswith("ray::JobSupervisor")


def queues_a_ray_job(words: Sequence[str]) -> bool:
    return program_name(words) == "ray" and "submit" in words and "--no-wait" in words
