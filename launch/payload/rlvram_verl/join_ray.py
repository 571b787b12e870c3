"""The command of every node but the head: join the run's Ray, and serve until rlvram ends it."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from rlvram_evidence import check_gpu_uuids, configuration_error

from .nodes import GLOO, POLL_SECONDS, gloo_interface

_START_INSIDE = """import json, os, sys
folder, command, variables = json.load(open(sys.argv[1]))
os.chdir(folder)
os.execve(command[0], command, variables)
"""


def wait_for_invitation(path: Path) -> dict[str, Any]:
    while True:
        with suppress(FileNotFoundError):
            # NFS remembers that a name was missing, until its folder is listed.
            for folder in (path.parents[2], path.parents[1], path.parent):
                list(folder.iterdir())
            return dict(json.loads(path.read_text()))
        time.sleep(POLL_SECONDS)


def follow_head(invitation: dict[str, Any]) -> NoReturn:
    """Start again with the container, Python, folder and variables that verl has on the head."""

    def own(text: str) -> str:
        return text.replace(invitation["scratch"], os.environ["RLVRAM_SCRATCH"])

    changed = {**os.environ, **invitation["variables"]}
    changed.update({k: own(v) for k, v in invitation["variables"].items() if v is not None})
    variables = {name: value for name, value in changed.items() if value is not None}
    python, folder = invitation["python"], own(invitation["folder"])
    command = [python, "-m", "rlvram_verl.join_ray", json.dumps(invitation["ray"])]
    try:
        if invitation["container"]:
            # The container may clean the environment, and a command line would show Ray's token.
            start = Path(os.environ["RLVRAM_SCRATCH"], "start.json")
            start.touch(mode=0o600)
            start.write_text(json.dumps([folder, command, variables]))
            words, folder, needed = invitation["container"]
            command = [*map(own, words), python, "-c", _START_INSIDE, str(start)]
            variables = {**os.environ, **needed}
        os.chdir(folder)
        os.execvpe(command[0], command, variables)
    except OSError as error:
        configuration_error(
            f"verl uses {error.filename or python} on the first node, which this node cannot: "
            f"{error.strerror}. Put it on a shared file system."
        )


def serve(options: dict[str, Any]) -> NoReturn:
    """Join Ray directly. `ray start` refuses to join unless it may probe a public address."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    check_gpu_uuids()
    os.environ[GLOO] = gloo_interface(os.environ.get(GLOO))
    own = {"node_ip_address": os.environ["RLVRAM_NODE_ADDRESS"]}
    own["temp_dir"] = os.environ["RLVRAM_SCRATCH"]
    Node(RayParams(**options, **own), head=False, shutdown_at_exit=False, spawn_reaper=False)
    while True:  # stay after Ray has ended too, since a script may go on after verl
        signal.pause()


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(json.loads(sys.argv[1]))
    follow_head(wait_for_invitation(Path(os.environ["RLVRAM_RAY_INVITATION"])))
