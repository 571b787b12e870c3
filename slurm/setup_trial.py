"""Try a site's set-up lines outside an allocation."""

import os
import subprocess
import tempfile
from pathlib import Path

from ..protocols.errors import Problem

_SETUP_SECONDS = 300


def adopt_setup(lines: list[str]) -> list[Problem]:
    """Run the lines, and give this process the environment that they leave."""
    place, fix = "site file, setup", "make each line work in a fresh `bash`."
    trap = """trap 'echo "$BASH_COMMAND" >>"$0/failed"' ERR"""
    script = "\n".join([trap, *lines, 'env -0 >"$0/environment"'])
    with tempfile.TemporaryDirectory() as folder:
        failed, environment = Path(folder, "failed"), Path(folder, "environment")
        try:
            done = subprocess.run(
                ["bash", "-c", script, folder],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SETUP_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return [Problem(place, f"did not end in {_SETUP_SECONDS} s.", fix)]
        if failed.exists() or not environment.exists():
            said = done.stderr.decode(errors="replace").replace(f"{folder}: ", "").strip()[-300:]
            line = failed.read_text(errors="replace").splitlines()[0] if failed.exists() else "exit"
            return [Problem(place, f"fails at `{line}`. {said}".strip(), fix)]
        pairs = (os.fsdecode(pair).partition("=") for pair in environment.read_bytes().split(b"\0"))
        os.environ.clear()
        os.environ.update({name: value for name, _, value in pairs if name})
    return []
