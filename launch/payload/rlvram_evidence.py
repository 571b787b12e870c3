"""How code in the trainer's environment reports to rlvram. Standard library only."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn


def append_line(path: str, record: Mapping[str, Any], mode: int = 0o666) -> None:
    """Append in one write, so that lines of several processes never mix and survive a kill."""
    line = json.dumps({**record, "time": time.time()}) + "\n"
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, mode)
    try:
        os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


def append_event(event: Mapping[str, Any]) -> None:
    """Record {"stage": name}, {"step": n, ...} or {"note": text}. Never fails the run."""
    if path := os.environ.get("RLVRAM_EVENTS"):
        try:
            append_line(path, event)
        except OSError as error:
            print(f"rlvram: an event was lost: {error}", file=sys.stderr, flush=True)


def answer(value: Any) -> None:
    """Print a result for rlvram, on a line that it can find among other output."""
    print(f"\nrlvram-answer: {json.dumps(value)}", flush=True)


def configuration_error(text: str) -> NoReturn:
    """End the run over a mistake in its set-up, which would spoil every other run too."""
    print(f"rlvram: configuration error: {text}", file=sys.stderr, flush=True)
    raise SystemExit(2)


def check_gpu_uuids() -> None:
    """End the run unless torch shows exactly the GPUs that are being sampled. Takes no memory."""
    sampled = [uuid for uuid in os.environ.get("RLVRAM_GPU_UUIDS", "").split(",") if uuid]
    if not sampled:
        return
    import torch

    devices = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    if all("@" in uuid for uuid in sampled):
        _check_amd_gpus(sampled, devices)
    elif not all(hasattr(device, "uuid") for device in devices):
        append_event({"note": "This torch gives no GPU UUIDs, so they were not checked."})
    elif _bare(seen := [str(device.uuid) for device in devices]) != _bare(sampled):
        configuration_error(
            f"CUDA shows the GPUs [{', '.join(seen)}], but [{', '.join(sampled)}] are sampled. "
            "Check that the container or wrapper passes the GPUs and CUDA_VISIBLE_DEVICES through."
        )


def _check_amd_gpus(sampled: Sequence[str], devices: Sequence[Any]) -> None:
    """Compare AMD GPUs, named ID@ADDRESS, by PCI address: torch spells their ids differently."""
    addresses = [uuid.rpartition("@")[2].partition(".")[0] for uuid in sampled]
    if all(hasattr(d, "pci_bus_id") for d in devices) and all(":" in a for a in addresses):
        seen = [f"{d.pci_domain_id:04x}:{d.pci_bus_id:02x}:{d.pci_device_id:02x}" for d in devices]
        shown, agrees = f"the GPUs [{', '.join(seen)}]", sorted(seen) == sorted(addresses)
    else:
        append_event({"note": "The GPUs' PCI addresses are unknown, so they were only counted."})
        shown, agrees = f"{len(devices)} GPUs", len(devices) == len(sampled)
    if not agrees:
        configuration_error(
            f"ROCm shows {shown}, but [{', '.join(sampled)}] are sampled. Check that torch is a "
            "ROCm build, and that the container or wrapper passes the GPUs through."
        )


def _bare(uuids: Sequence[str]) -> set[str]:
    return {uuid.strip().lower().removeprefix("gpu-") for uuid in uuids}
