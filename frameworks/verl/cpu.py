"""All that differs when verl runs on a CPU (`device: host`). None of it reaches a GPU's command."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from ...protocols.configuration import Row
from ...protocols.errors import Problem
from ...protocols.planning.plan import Plan
from .keys import ACTOR, MODEL, RAY_INIT, ROLLOUT, STORAGE_UNITS
from .launched import AGENT_WORKERS, BUCKET_MIB

PYTHON = Path(sys.prefix, "verl-cpu", "bin", "python")  # where `bootstrap` builds the environment
RELEASES = {"verl": "0.9.1", "vllm": "0.24.0+cpu", "torch": "2.11"}
LEAST_MIB, MIB_PER_RANK = 5500, 2500  # what the processes hold with a model of no size

# Ray wants a number for each rank. CUDA finds no GPU under these, so a real one stays untouched.
_FIRST_ABSENT_GPU = 1000
_MOST_DEFAULT_SEQUENCES = 1024  # for a script's own max_num_seqs; vLLM wants a token for each
_BUILD = (
    "in a checkout, run `python3 bootstrap prepare quickstart_verl`, which builds it; "
    "or name its python in the site file."
)
CRITIC_SETTINGS = {
    "critic.model.use_remove_padding": False,
    "+critic.model.override_config.attn_implementation": "sdpa",
    "critic.fsdp.use_torch_compile": False,
    "+critic.fsdp.mixed_precision.param_dtype": "fp32",
}


def settings(row: Row, nodes: int = 1) -> dict[str, object]:
    """The settings for a CPU, by Hydra key. They win over the fixed settings and the columns."""
    return {
        f"+{RAY_INIT}.num_gpus": row.gpu_count // nodes,
        # These need CUDA kernels, or a GPU's memory to give back.
        f"{MODEL}.use_remove_padding": False,
        f"+{MODEL}.override_config.attn_implementation": "sdpa",
        f"{ROLLOUT}.enforce_eager": True,
        f"+{ROLLOUT}.enable_sleep_mode": False,
        f"{ROLLOUT}.free_cache_engine": False,
        f"{ACTOR}.use_torch_compile": False,
        f"{ACTOR}.fsdp_config.use_torch_compile": False,
        # Most CPUs only emulate bfloat16, and vLLM warms up on a whole batch of tokens.
        f"{ROLLOUT}.dtype": "float32",
        f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype": "fp32",
        f"{ROLLOUT}.max_num_batched_tokens": max(128, row.max_num_seqs or _MOST_DEFAULT_SEQUENCES),
        # Each worker is a process that imports torch, and the bucket is host memory.
        AGENT_WORKERS: 1,
        "reward.num_workers": 1,
        STORAGE_UNITS: 1,
        BUCKET_MIB: 128,
    }


def variables(row: Row, nodes: int = 1) -> dict[str, str]:
    absent_gpus = range(_FIRST_ABSENT_GPU, _FIRST_ABSENT_GPU + row.gpu_count // nodes)
    return {
        "VERL_PLATFORM": "rlvram_cpu",
        "VERL_ENGINE_DEVICE": "cuda",  # verl registers its FSDP engine for no CPU device
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, absent_gpus)),
        "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB; without it, vLLM takes a share of the machine
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
    }


def least_mib(plan: Plan) -> int:
    """The least host memory that each node needs."""
    ranks = max(row.gpu_count for row in plan.configurations.values())
    return LEAST_MIB + MIB_PER_RANK * (ranks // plan.protocol.allocation_nodes)


def plan_problems(plan: Plan) -> Iterator[Problem]:
    for row in plan.configurations.values():
        needs_cuda = {
            "sequence_parallel_size above 1": (row.sequence_parallel_size or 1) > 1,
            "use_fused_kernels": row.use_fused_kernels,
            "activation_offload": row.activation_offload,
        }
        for name in filter(needs_cuda.get, needs_cuda):
            place = f"configuration {row.configuration_id}"
            yield Problem(place, f"has {name}, which needs a GPU.", "leave it out on a CPU.")
    least = least_mib(plan)
    for key in ("device_capacity_mib", "host_memory_mib"):
        if (getattr(plan.protocol, key) or least) < least:
            cause = f"is below the {least:,} MiB that verl, Ray and vLLM need on a CPU."
            yield Problem(key, cause, 'raise it, or use trainer "trl", which needs far less.')


def unbuilt_problems(python: str | None) -> list[Problem]:
    if python == str(PYTHON) and not PYTHON.exists():
        return [Problem(str(PYTHON.parents[1]), "holds no environment for verl on a CPU.", _BUILD)]
    return []


def machine_problems(plan: Plan, place: str, versions: Mapping[str, str]) -> Iterator[Problem]:
    """Why this machine, with the packages of the environment `place`, could not finish a run."""
    for name, wanted in RELEASES.items():
        if not versions[name].startswith(wanted):
            cause = f"has {name} {versions[name]}, but verl on a CPU needs {wanted}."
            yield Problem(place, cause, _BUILD)
    free_mib, least = psutil.virtual_memory().available / 2**20, least_mib(plan)
    if free_mib < least:
        cause = f"has {free_mib:,.0f} MiB of memory free, but verl on a CPU needs {least:,}."
        yield Problem("this machine", cause, "close other programs, or use a larger machine.")
