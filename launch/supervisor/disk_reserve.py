"""Keep room on the disk for the record that says how something ended."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...results.store.files import DRAFT_PREFIX

_SPARE_BYTES = 2**16


@contextmanager
def disk_reserve(folder: Path) -> Iterator[None]:
    spare = folder / f"{DRAFT_PREFIX}{os.urandom(8).hex()}"
    with suppress(OSError):
        spare.write_bytes(os.urandom(_SPARE_BYTES))  # zeros might be compressed away
    try:
        yield
    finally:
        with suppress(OSError):
            spare.unlink()
