"""A site's set-up lines: run once at the start of each allocation, or tried by `doctor`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ..protocols.errors import Problem
from ..protocols.hashing import sha256_of_bytes
from .site import Site

_DONE_VARIABLE = "RLVRAM_SETUP_SHA256"
_LINES_VARIABLE = "RLVRAM_SETUP_LINES"
_SETUP_SECONDS = 300


def setup_script(site: Site) -> str:
    """Bash that runs the set-up lines. Their output goes to stderr, and a `cd` is undone."""
    return "\n".join(
        [
            "{ # The site's set-up lines.",
            "rlvram_folder=$PWD",
            *site.setup,
            'cd "$rlvram_folder"',
            f"export {_DONE_VARIABLE}={_digest(site)}",
            "} >&2",
        ]
    )


def prepare_setup(site: Site) -> list[str]:
    """Return the words to put before a command, so that it starts after the set-up lines.

    The lines go in a variable, as they may hold secrets and `ps` shows arguments to everyone.
    """
    if not site.setup:
        return []
    os.environ[_LINES_VARIABLE] = setup_script(site)
    run_lines = f'export -n {_LINES_VARIABLE}; eval "${_LINES_VARIABLE}"'
    return ["bash", "-c", f'{run_lines}\nexec "$@"', "setup"]


def restart_after_setup(site: Site) -> None:
    """Start this process again after the set-up lines, unless the job's script has run them."""
    if site.setup and os.environ.get(_DONE_VARIABLE) != _digest(site):
        os.execvp("bash", [*prepare_setup(site), sys.executable, *sys.orig_argv[1:]])


def adopt_setup(lines: list[str]) -> list[Problem]:
    """Run the set-up lines, and give this process the environment that they leave."""
    place, fix = "site file, setup", "make each line work in a fresh `bash`."
    trap = """trap 'echo "$BASH_COMMAND" >>"$0/failed"' ERR"""
    script = "\n".join([trap, *lines, 'env -0 >"$0/environment"'])
    with tempfile.TemporaryDirectory() as folder:
        failed, environment = Path(folder, "failed"), Path(folder, "environment")
        Path(folder, "lines").write_text(script)  # `ps` would show an argument to everyone
        try:
            done = subprocess.run(
                ["bash", "-c", 'eval "$(<"$0/lines")"', folder],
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


def _digest(site: Site) -> str:
    return sha256_of_bytes("\n".join(site.setup).encode())
