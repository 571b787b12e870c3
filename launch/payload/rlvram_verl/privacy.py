"""Keep a run's Ray, torch store and weight sync from the network and from other runs.

The variables in launch/trainers/verl/variables.py put Ray, vLLM, Gloo and NCCL on loopback,
or on the job's own addresses if it has several nodes.
"""

from __future__ import annotations

import ctypes
import functools
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from ipaddress import ip_address
from types import ModuleType
from typing import Any

from rlvram_evidence import append_event
from rlvram_patches import Function, Patches

LOOPBACK = "127.0.0.1"
SHARED_SOCKET_PREFIX = "ipc:///tmp/rl-colocate-zmq-"


def keep_private(patches: Patches) -> None:
    # Made here and inherited, so that no command line or record holds it.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    patches.add("ray._private.node", start_no_dashboard, "Ray may ask cloud metadata addresses")
    patches.add("torch.distributed.rendezvous", bind_store, "torch listens on every address")
    patches.add(
        "verl.workers.rollout.vllm_rollout.bucketed_weight_transfer",
        use_private_sockets,
        "two runs on one node may share a weight-sync socket",
    )


def start_no_dashboard(node: ModuleType) -> None:
    """Skip Ray's dashboard process, which asks cloud metadata addresses even when it is off."""
    original = node.Node.start_api_server

    def start_api_server(self: Any, *, include_dashboard: bool | None, **options: Any) -> None:
        if not find_spec("ray._private.authentication"):
            append_event({"note": "This Ray has no tokens: any user of the node can reach it."})
        if include_dashboard:
            original(self, include_dashboard=include_dashboard, **options)

    node.Node.start_api_server = start_api_server


def bind_store(rendezvous: Any) -> None:
    """Bind torch's store to one address. By itself it listens on all of them."""
    original, libc = rendezvous.TCPStore, ctypes.CDLL(None)
    libc.__res_init.restype, libc.__res_state.restype = None, ctypes.POINTER(ctypes.c_int)

    def open_store(*args: Any, **options: Any) -> Any:
        try:
            host = options["host_name"]
            family = socket.AF_INET6 if ip_address(host).version == 6 else socket.AF_INET
        except (KeyError, ValueError):
            return original(*args, **options)
        is_own = host in (LOOPBACK, os.environ.get("RLVRAM_NODE_ADDRESS"))
        if is_own and options.get("is_master") and (port := options.get("port")):
            with suppress(OSError):  # a second store on a port shares the first one's server
                server = socket.create_server((host, port), family=family)
                options["master_listen_fd"] = server.detach()
        with no_dns(libc):  # torch would look up the address in DNS, only for its log
            return original(*args, **options)

    rendezvous.TCPStore = open_store


@contextmanager
def no_dns(libc: ctypes.CDLL) -> Iterator[None]:
    """Turn off DNS look-ups in this thread, by setting `retry` of resolver(3) to 0."""
    libc.__res_init()
    state = libc.__res_state()  # it starts with two numbers: the timeout, and the tries
    tries, state[1] = state[1], 0
    try:
        yield
    finally:
        state[1] = tries


def use_private_sockets(transfer: ModuleType) -> None:
    """Move the weight-sync sockets into the run's folder. Their names are the same in all runs."""
    private_prefix = f"ipc://{os.environ['RLVRAM_SCRATCH']}/sync-"

    def redirect(original: Function) -> Function:
        @functools.wraps(original)
        def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if handle := getattr(self, "zmq_handle", None):
                self.zmq_handle = handle.replace(SHARED_SOCKET_PREFIX, private_prefix)

        return initialize

    # Both ends are looked up first: to move only one of them would hang the run.
    for end in (transfer.BucketedWeightSender, transfer.BucketedWeightReceiver):
        end.__init__ = redirect(end.__init__)
