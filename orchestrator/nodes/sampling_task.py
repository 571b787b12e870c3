"""What `measure` starts on each other node of its job: it samples, and runs nothing of the user's.

It reads a Place and answers FOUND, then reads Limits and answers SAMPLING. A third line ends it.
"""

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any, TypedDict

from ...launch.supervisor.client import Forwarder, catch_interrupts
from ...launch.trainer import Invocation
from ...monitors.devices.base import Device, DeviceError, SourceSpec, open_source
from ...protocols.errors import InputError, refuse
from ...results.store.files import Store
from ...results.store.records import EXIT, MEASURED_RUN, RunLimits
from ...slurm.job_nodes import own_node
from ..node_checks import mig_problems
from .run import Run

FOUND, SAMPLING = "rlvram-found: ", "rlvram-sampling"
# This script takes the command's place on the node, and exits with 0 once the command is over. It
# leaves signals to the command. If `measure` is killed, it waits for the head's exit record.
_WAIT = f"""trap '' HUP INT TERM USR1 USR2
echo {SAMPLING}
read -r line || until [ -e "$1" ] || [ ! -d "${{1%/*}}" ]; do sleep 1; done"""


class Place(TypedDict):
    """What to sample, and where the evidence goes."""

    root: str
    folder: str
    source: SourceSpec


class Found(TypedDict):
    """The node's GPUs."""

    devices: list[Device]
    hidden: int  # how many more it can open, which its variables hide
    at: float  # by its own clock


class Limits(TypedDict):
    """The limits and interval that the head has worked out from the GPUs of all nodes."""

    rule: RunLimits
    interval_ms: int
    job_id: str


def main() -> None:
    place: Place = _next_line()
    store = Store(Path(place["root"]))
    if not os.access(store.root / place["folder"], os.W_OK):
        sys.exit(f"it cannot write in {store.root}. Give --out a folder that every node mounts.")
    source = open_source(place["source"])
    if not (devices := source.devices()):
        raise DeviceError("no GPU is visible.")
    refuse(mig_problems(devices))
    hidden = source.hidden_devices()
    found = Found(devices=devices, hidden=len(hidden), at=time.time())
    print(f"\n{FOUND}{json.dumps(found)}", flush=True)
    limits: Limits = _next_line()
    wait = ["/bin/sh", "-c", _WAIT, "sh", str(store.root / MEASURED_RUN / EXIT)]
    run = Run(
        store=store,
        folder=place["folder"],
        invocation=Invocation(wait, {}, Path("/")),
        environment={"PATH": os.environ.get("PATH", os.defpath)},
        source=place["source"],
        devices=devices,
        spare_uuids=[gpu["uuid"] for gpu in hidden],
        versions=source.versions(),
        timeout_seconds=None,
        hang_timeout_seconds=math.inf,
        node=own_node(),
        only_serves=True,
        **limits,
    )
    with catch_interrupts(Forwarder) as interrupts:
        run.execute(interrupts, None, echo_to=1)


def _next_line() -> Any:
    # A buffer would swallow the lines that come later.
    with os.fdopen(0, "rb", buffering=0, closefd=False) as unbuffered:
        return json.loads(unbuffered.readline().strip() or sys.exit("`measure` is gone."))


if __name__ == "__main__":
    try:
        main()
    except (InputError, DeviceError, OSError) as error:
        sys.exit(" ".join(str(error).split()))
