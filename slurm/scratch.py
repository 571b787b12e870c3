"""Where a node keeps a run's temporary files.

Triton loads the libraries that it compiles from there, and a trial starts its stand-in programs
from there. Both fail on a file system that is mounted `noexec`.
"""

import os
import tempfile
from pathlib import Path

from .site import Site

_LONGEST_TEMP_FOLDER = 20  # Ray puts sockets, whose paths are limited, under a run's scratch
_SYSTEM_FOLDERS = ("/tmp", "/var/tmp")


def scratch_root(site: Site) -> Path:
    """The site's choice, or else the first usual folder that can hold programs."""
    if site.scratch_root:
        return Path(site.scratch_root)
    usual = (tempfile.gettempdir(), *_SYSTEM_FOLDERS)
    folders = [Path(name) for name in usual if len(name) <= _LONGEST_TEMP_FOLDER]
    usable = (each for each in folders if os.access(each, os.W_OK) and not is_noexec(each))
    return next(usable, folders[0])


def is_noexec(folder: Path) -> bool:
    return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)
