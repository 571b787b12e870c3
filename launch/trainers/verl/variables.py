"""The environment variables of a verl run."""

from ....results.store.records import EVENTS, METRICS
from ....slurm.site import Site
from ...environment import PAYLOAD
from ...trainer import RunContext

HOOK_VARIABLE, HOOK = "VERL_USE_EXTERNAL_MODULES", "rlvram_verl_hook"
_PRIVATE_RAY = {
    "RAY_AUTH_MODE": "token",  # the hook adds the token
    # This also works on Linux: Ray probes no public address, and by default listens on loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
_ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "no_grpc_proxy": "127.0.0.1,localhost",
}
_DEFAULT_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_OFFLINE": "1",
    "HYDRA_FULL_ERROR": "1",
    "PYTHONUNBUFFERED": "1",
    # Ray would also kill the process that removes vLLM's shared memory. rlvram ends them all.
    "RAY_kill_child_processes_on_worker_exit": "0",
    "RAY_process_group_cleanup_enabled": "0",
}
NOT_FOR_SITES = (HOOK_VARIABLE, "VERL_FILE_LOGGER_PATH", "ROCR_VISIBLE_DEVICES")


def run_variables(run: RunContext, site: Site) -> dict[str, str]:
    """All the variables of a run. The site's own replace the defaults among them."""
    defaults = _DEFAULT_VARIABLES | {
        "TMPDIR": str(run.scratch),
        # Shared caches need locks, which cluster file systems often lack.
        "HF_DATASETS_CACHE": f"{run.scratch}/datasets",
        "TRITON_CACHE_DIR": f"{run.scratch}/triton",
        "VLLM_CACHE_ROOT": f"{run.scratch}/vllm",
    }
    defaults = {name: value for name, value in defaults.items() if name not in site.environment}
    return {**defaults, **fixed_variables(run), "PYTHONPATH": str(PAYLOAD)}


def fixed_variables(run: RunContext) -> dict[str, str]:
    """The variables that neither the site nor a script may change."""
    node, network = run.node, _ON_LOOPBACK
    if node.count > 1:  # the payload adds Gloo's interface, and NCCL chooses its own
        network = {
            "RLVRAM_NODE_ADDRESS": node.address,
            "VLLM_HOST_IP": node.address,
            "no_grpc_proxy": f"{network['no_grpc_proxy']},{node.address},{node.head_address}",
            "RLVRAM_RAY_INVITATION": str(run.shared_secrets),
            **({} if node.rank else {"RLVRAM_RAY_NODES": str(node.count)}),
        }
    return {**_PRIVATE_RAY, **network, **run.variables, **evidence_variables(run)}


def variables_for_workers(run: RunContext) -> dict[str, str]:
    """The variables that Ray sets in every worker, although workers also inherit them."""
    if run.node.count > 1:
        return {HOOK_VARIABLE: HOOK}
    # Ray would expand a `$`.
    return {name: value for name, value in evidence_variables(run).items() if "$" not in value}


def evidence_variables(run: RunContext) -> dict[str, str]:
    """The variables that tell verl's file logger and rlvram's hook where to write."""
    evidence = str(run.evidence)
    variables = {
        HOOK_VARIABLE: HOOK,
        "VERL_FILE_LOGGER_PATH": f"{evidence}/{METRICS}",
        "RLVRAM_EVENTS": f"{evidence}/{EVENTS}",
        "RLVRAM_SCRATCH": str(run.scratch),
    }
    if run.configuration.allocator_trace_enabled:
        variables["RLVRAM_ALLOCATOR_TRACE"] = evidence
        variables["RLVRAM_ALLOCATOR_SYNC"] = str(int(run.configuration.allocator_trace_sync))
    return variables
