"""Secrets that a run's processes meet only as they run, such as `export KEY=$(cat file)`.

They are noted in a private file beside the log, as NAME=VALUE and a NUL each, until the log is
clean. launch/payload/startup/sitecustomize.py writes there too. Standard library only.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from .secrets import remember, remember_values, secrets_in

NOTED = ".draft-secrets"  # a draft is no evidence, so it is never hashed
_APPEND = os.O_WRONLY | os.O_APPEND


class SecretNotes:
    """Remembers the secrets that it is shown, and notes them for the folder's other readers."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / NOTED
        self._seen: set[int] = set()  # most variables come again and again
        self._noted: set[str] = set()

    def create(self) -> None:
        """Only the folder's owner does, so that no late writer leaves the file behind."""
        with suppress(OSError):
            self._path.touch(0o600)

    def learn(self, variables: Iterable[str], command: Sequence[str]) -> None:
        """Each variable is NAME=VALUE."""
        unseen = [x for x in (*zip(variables), tuple(command)) if hash(x) not in self._seen]
        values = set(secrets_in(unseen)) - self._noted
        remember_values(values)
        self._seen.update(map(hash, unseen))
        self._noted |= values
        if values:
            with suppress(OSError), os.fdopen(os.open(self._path, _APPEND), "wb") as file:
                file.write(os.fsencode("".join(f"SECRET={value}\0" for value in values)))


def remember_noted(folder: Path) -> None:
    with suppress(OSError):
        remember(*zip(set(os.fsdecode((folder / NOTED).read_bytes()).split("\0"))))
