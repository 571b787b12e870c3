"""Start a user's script so that its `python3` is this Python, with the run's own variables."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import Any

from rlvram_verl.nodes import remember_variables

# A last guard, for a call that reading the script did not find.
_RAY = """case "$1" in start|stop|job|up|down)
  echo "rlvram: configuration error: the script calls ray $1; remove that." >&2; exit 2;;
esac
exec {python} -m ray.scripts.scripts "$@"
"""


def python_launcher(orders: dict[str, Any]) -> str:
    """It puts back what the script may have replaced, and keeps the script's own list entries."""
    lines = [f"export {name}={shlex.quote(value)}" for name, value in orders["variables"].items()]
    for name, (ours, between) in orders["lists"].items():
        first = shlex.quote(ours)
        lines.append(
            f'case "${name}{between}" in {first}{between}*) ;; '
            f'*) export {name}={first}"${{{name}:+{between}${name}}}";; esac'
        )
    return "\n".join([*lines, f'exec {shlex.quote(sys.executable)} "$@"\n'])


def main(command: list[str]) -> None:
    folder = Path(os.environ["RLVRAM_SCRATCH"], "bin")
    folder.mkdir()
    if "RLVRAM_RAY_NODES" in os.environ:
        remember_variables()
    python = python_launcher(json.loads(os.environ["RLVRAM_SCRIPT"]))
    ray = _RAY.format(python=shlex.quote(sys.executable))
    for name, text in {"python": python, "python3": python, "ray": ray}.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}")
        (folder / name).chmod(0o700)
    search_path = [str(folder), str(Path(sys.executable).parent), *os.get_exec_path()]
    os.environ["PATH"] = os.pathsep.join(search_path)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"rlvram: configuration error: {command[0]} cannot be started: {error.strerror}.")


if __name__ == "__main__":
    main(sys.argv[1:])
