"""The head's side of a run on several nodes: it starts Ray, and invites the other nodes.

The invitation is a file with Ray's token. Only the user can read it, and it is deleted after use.
join_ray.py is the other nodes' side.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rlvram_evidence import append_event, configuration_error
from rlvram_patches import Function

GLOO = "GLOO_SOCKET_IFNAME"
JOIN_SECONDS = 300
POLL_SECONDS = 0.2
_FIRST_VARIABLES = "gate/variables.json"  # the script's first variables, in the scratch folder
_RESOURCES = ("num_cpus", "num_gpus", "object_store_memory")


def gloo_interface(given: str | None) -> str:
    """Choose Gloo's network interface: the given one if it can work, or else the node's own.

    Left alone, Gloo resolves the host's name, which may give loopback. NCCL is left alone: it
    prefers InfiniBand, and a site names another fast network in its variables or in nccl.conf.
    """
    import psutil

    interfaces, address = psutil.net_if_addrs(), os.environ["RLVRAM_NODE_ADDRESS"]
    if given and all(name in interfaces and name != "lo" for name in given.split(",")):
        return given
    names = {each.address: name for name, own in interfaces.items() for each in own}
    if address not in names:
        configuration_error(
            f"No network interface here has the node's address, {address}. "
            "Check that the container or wrapper keeps the node's network."
        )
    if given:
        append_event({"note": f"Gloo uses {names[address]}, as {given} leads to no other node."})
    return str(names[address])


def lead_nodes(ray: Any) -> None:
    original = ray.init

    def init(*args: Any, **options: Any) -> Any:
        if options.get("address") != "local":
            return original(*args, **options)
        changes, runtime = script_changes(), options.get("runtime_env") or {}
        for_all = dict(runtime.get("env_vars") or {})
        if GLOO in for_all:  # each node checks it against its own interfaces
            os.environ[GLOO] = changes[GLOO] = for_all.pop(GLOO)
        os.environ[GLOO] = gloo_interface(os.environ.get(GLOO))
        options["runtime_env"] = {**runtime, "env_vars": for_all}
        options["_node_ip_address"] = os.environ["RLVRAM_NODE_ADDRESS"]
        context = original(*args, **options)
        with invitation(ray.get_runtime_context().gcs_address, options, changes):
            wait_for_nodes(ray, int(os.environ["RLVRAM_RAY_NODES"]))
        keep_trainer_here(ray)
        return context

    ray.init = init


def script_changes() -> dict[str, str | None]:
    """Find what the script exported or unset. It ran only on the head, but all nodes need it."""
    path = Path(os.environ["RLVRAM_SCRATCH"], _FIRST_VARIABLES)
    if not path.exists():
        return {}
    first, now = json.loads(path.read_text()), os.environ
    return {name: now.get(name) for name in {*first, *now} if first.get(name) != now.get(name)}


@contextmanager
def invitation(
    address: str, options: dict[str, Any], changes: dict[str, str | None]
) -> Iterator[None]:
    path = Path(os.environ["RLVRAM_RAY_INVITATION"])
    ours = {"RLVRAM_HEAD_EVENTS": os.environ["RLVRAM_EVENTS"]}
    ours["RAY_AUTH_TOKEN"] = os.environ["RAY_AUTH_TOKEN"]
    content = {
        "ray": {"gcs_address": address, **{name: options.get(name) for name in _RESOURCES}},
        "python": sys.executable,
        "folder": str(Path.cwd()),
        "scratch": os.environ["RLVRAM_SCRATCH"],
        "variables": changes | ours,
        "container": json.loads(os.environ.get("RLVRAM_CONTAINER", "null")),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:  # mode 0600
        json.dump(content, draft)
    try:
        Path(draft.name).replace(path)
        yield
    finally:
        path.unlink(missing_ok=True)
        with suppress(OSError):
            path.parent.rmdir()


def wait_for_nodes(ray: Any, count: int) -> None:
    """Wait until all nodes have joined, since verl counts the GPUs only once."""
    deadline = time.monotonic() + JOIN_SECONDS
    while (joined := sum(node["Alive"] for node in ray.nodes())) < count:
        if time.monotonic() > deadline:
            configuration_error(
                f"Only {joined} of {count} nodes joined Ray in {JOIN_SECONDS} s. Check that they "
                f"can open TCP ports of each other, such as at {os.environ['RLVRAM_NODE_ADDRESS']}."
            )
        time.sleep(POLL_SECONDS)


def keep_trainer_here(ray: Any) -> None:
    """Keep verl's trainer on the head, since its stages need the head's files and clock."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)

    def pinned(original: Function) -> Function:
        def start(self: Any, *args: Any, **options: Any) -> Any:
            is_placed = any(map(options.get, ("scheduling_strategy", "num_gpus", "resources")))
            if not is_placed and options.get("placement_group", "default") == "default":
                options["scheduling_strategy"] = here
            return original(self, *args, **options)

        return start

    # Only the driver is patched. In verl 0.1 and 0.2, the trainer is a task and not an actor.
    for kind in (ray.actor.ActorClass, ray.remote_function.RemoteFunction):
        kind._remote = pinned(kind._remote)
