"""Keep what a report or an export needs of each run, so that only the audit reads the traces."""

import os
import pickle
import tempfile
import weakref
import zlib
from collections.abc import Callable
from typing import Generic, TypeVar

from ..run.evidence import Evidence

_Part = TypeVar("_Part")
_MOST_BYTES_IN_MEMORY = 2**20


class KeptEvidence(Generic[_Part]):
    """One part of each run's evidence, held in a temporary file so that memory stays flat."""

    def __init__(self, part_of: Callable[[Evidence], _Part], memory_only: bool = True) -> None:
        """Set `memory_only` to False if `part_of` also needs the trace's power readings."""
        self.memory_only = memory_only
        self._part_of = part_of
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[str, int] = {}

    def add(self, run: str, evidence: Evidence) -> None:
        self._offsets[run] = self._file.seek(0, os.SEEK_END)
        pickle.dump(zlib.compress(pickle.dumps(self._part_of(evidence)), level=1), self._file)

    def __getitem__(self, run: str) -> _Part:
        self._file.seek(self._offsets[run])
        part: _Part = pickle.loads(zlib.decompress(pickle.load(self._file)))
        return part
