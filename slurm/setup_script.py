"""Run a site's set-up lines first in each allocation, and only once, whatever the route."""

import os
import sys

from ..protocols.hashing import sha256_of_bytes
from .site import Site

_DONE_VARIABLE = "RLVRAM_SETUP_SHA256"


def setup_script(site: Site) -> str:
    """Bash that runs the lines. What they print, and where they go, changes nothing for us."""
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


def after_setup(site: Site) -> list[str]:
    """Words to put before a command, so that it starts after the lines."""
    return ["bash", "-c", f'{setup_script(site)}\nexec "$@"', "setup"] if site.setup else []


def restart_after_setup(site: Site) -> None:
    """For a site file that the script did not know of. Returns only if the lines have run."""
    if site.setup and os.environ.get(_DONE_VARIABLE) != _digest(site):
        os.execvp("bash", [*after_setup(site), sys.executable, *sys.orig_argv[1:]])


def _digest(site: Site) -> str:
    return sha256_of_bytes("\n".join(site.setup).encode())
