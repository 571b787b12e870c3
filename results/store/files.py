"""Files on a shared file system: written whole and once, and hashed so that a change shows."""

import errno
import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...protocols.hashing import sha256_of_bytes, sha256_of_file
from ...protocols.secrets import hidden_data
from . import lookups
from .records import EXIT, IDLE_AFTER, RESULT

DRAFT_PREFIX = ".draft-"
PRIVATE = 0o600
# The keys under which a record quotes a command, a log or an error.
_QUOTING_KEYS = ("command", "variables", "detail", "error", "reason", "diagnosis", "notes")
# Left by interrupted writes, by NFS, and by file browsers on a laptop.
_LITTER = (DRAFT_PREFIX, ".nfs", ".DS_Store", "._", "Thumbs.db", "desktop.ini")


class BrokenRecordError(Exception):
    """A record is not as it was written."""


@dataclass(frozen=True)
class Store:
    """A folder of JSON records, each with a checksum of its path and content.

    Use its `exists` rather than `Path.exists`, which believes NFS's cache of missing files.
    """

    root: Path
    salt: str = ""  # ties records to one campaign

    def create(self, name: str, record: Mapping[str, Any]) -> bool:
        """Write a record unless it exists. Of any number of racing callers, one gets True."""
        quotes = {key: record[key] for key in _QUOTING_KEYS if key in record}
        record = {**record, **hidden_data(quotes)}
        rest = json.dumps(record, indent=1).encode().removeprefix(b"{\n") + b"\n"
        return create_file(self.root / name, self._first_line(name, rest) + b"\n" + rest)

    def append(self, folder: str, record: Mapping[str, Any]) -> int:
        """Write a record under the next free number."""
        return self.take_number(folder, lambda n: self.create(numbered(folder, n), record))

    def take_number(self, folder: str, write: Callable[[int], bool]) -> int:
        """Try each next number until `write` wins one."""
        return next(filter(write, itertools.count(self.next_number(folder))))

    def read(self, name: str) -> Any:
        """The record, or None if there is none."""
        try:
            content = self.read_bytes(name)
        except IsADirectoryError:
            raise BrokenRecordError(name) from None
        if content is None:
            return None
        if name.endswith(EXIT):  # the run's other files are now complete: drop cached misses
            lookups.refresh((self.root / name).parent)
        first_line, _, rest = content.partition(b"\n")
        if first_line != self._first_line(name, rest):
            raise BrokenRecordError(name)
        return json.loads("{" + rest.decode())

    def read_bytes(self, name: str) -> bytes | None:
        return lookups.look_up(f"{self.root}/{name}", read_whole)

    def exists(self, name: str) -> bool:
        return lookups.exists(self.root / name)

    def names(self, folder: str) -> list[str]:
        return sorted(lookups.look_up(f"{self.root}/{folder}", os.listdir) or [])

    def numbers(self, folder: str) -> list[int]:
        stems = (name.removesuffix(".json") for name in self.names(folder))
        return sorted(int(stem) for stem in stems if stem.isascii() and stem.isdigit())

    def next_number(self, folder: str) -> int:
        return max(self.numbers(folder), default=0) + 1

    def _first_line(self, name: str, rest: bytes) -> bytes:
        checksum = sha256_of_bytes(f"{self.salt}\n{name}\n".encode() + rest)
        return f'{{"record_sha256": "{checksum}",'.encode()


@dataclass(frozen=True)
class CachingStore(Store):
    """A store that reads each record once, as none is ever rewritten. Misses are not cached."""

    found: dict[str, Any] = field(default_factory=dict)

    def read(self, name: str) -> Any:
        if self.found.get(name) is None:
            self.found[name] = super().read(name)
        return self.found[name]


def numbered(folder: str, number: int, part: str = "") -> str:
    return f"{folder}/{number:05d}{part and '.'}{part}.json"


def create_file(path: Path, content: bytes) -> bool:
    """Make a file appear whole or not at all. False if it exists."""
    lookups.make_folder(path.parent)
    draft = path.with_name(DRAFT_PREFIX + os.urandom(8).hex())
    try:
        _write_new(draft, content)
        os.link(draft, path)
    except FileExistsError:
        # NFS can repeat a request that succeeded, and report the repeat's failure.
        if draft.stat().st_nlink == 1:
            return False
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise OSError(error.errno, error.strerror, str(path)) from None
        try:
            _write_new(path, content)  # without hard links, this is exclusive but not atomic
        except FileExistsError:
            return False
    finally:
        draft.unlink(missing_ok=True)
    descriptor = os.open(path.parent, os.O_RDONLY)
    with suppress(OSError):  # some network file systems sync folders on their own, and refuse
        os.fsync(descriptor)
    os.close(descriptor)
    return True


def replace_file(path: Path, content: bytes, mode: int) -> None:
    """Give a file new content, whole or not at all."""
    draft = path.with_name(DRAFT_PREFIX + os.urandom(8).hex())
    try:
        draft.touch(mode)
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_litter(name: str) -> bool:
    return name.startswith(_LITTER)


def hash_run_files(folder: Path) -> dict[str, str]:
    """The hashes for exit.json, of every file that a run writes before it."""
    names = set(_regular_files(folder)) - {EXIT, IDLE_AFTER, RESULT}
    return {name: sha256_of_file(folder / name) for name in sorted(names)}


def _regular_files(folder: Path) -> Iterator[str]:
    for entry in os.scandir(folder):
        if is_litter(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from (f"{entry.name}/{name}" for name in _regular_files(Path(entry.path)))
        elif entry.is_file():
            yield entry.name


def read_whole(path: str) -> bytes:
    """Read a file twice as fast as open() does. `status` reads tens of thousands."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 2**16), b""))
    finally:
        os.close(descriptor)


def _write_new(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def disk_reserve(folder: Path) -> Iterator[None]:
    """Reserve some disk space during the block, so that its ending can still be recorded."""
    spare = folder / f"{DRAFT_PREFIX}{os.urandom(8).hex()}"
    with suppress(OSError):
        spare.write_bytes(os.urandom(2**16))  # zeros might be compressed away
    try:
        yield
    finally:
        with suppress(OSError):
            spare.unlink()
