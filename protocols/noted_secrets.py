"""Share secrets that appear only during a run, as with `export KEY=$(cat file)`.

A private file beside the log holds them, as NAME=VALUE and a NUL each, until they are removed from
the log. launch/payload/startup/sitecustomize.py writes there too. Standard library only.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from .secrets import remember, remember_values, secrets_in

NOTED = ".draft-secrets"  # files named .draft-* are not evidence, so they are never hashed
_APPEND = os.O_WRONLY | os.O_APPEND


class SecretNotes:
    """Remembers secrets in this process, and writes them down for the run's other processes."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NOTED
        self._seen: set[int] = set()  # hashes of what was searched; most variables recur
        self._noted: set[str] = set()

    def create(self) -> None:
        """Create the file. Writers never do, so a late one cannot leave it behind after cleanup."""
        with suppress(OSError):
            self._path.touch(0o600)

    def learn(self, variables: Iterable[str], command: Sequence[str]) -> None:
        """Note the secrets in a command and in its variables, each given as NAME=VALUE."""
        unseen = [x for x in (*zip(variables), tuple(command)) if hash(x) not in self._seen]
        values = set(secrets_in(unseen)) - self._noted
        remember_values(values)
        self._seen.update(map(hash, unseen))
        self._noted |= values
        if values:
            with suppress(OSError), os.fdopen(os.open(self._path, _APPEND), "wb") as file:
                file.write(os.fsencode("".join(f"SECRET={value}\0" for value in values)))


def remember_noted(folder: Path) -> None:
    """Hide, from now on, the secrets that the run's processes have noted in this folder."""
    with suppress(OSError):
        remember(*zip(set(os.fsdecode((folder / NOTED).read_bytes()).split("\0"))))
