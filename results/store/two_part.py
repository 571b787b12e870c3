"""Records in two parts: a submission and its jobs, an allocation and its end.

An empty file stands in for the second part until it is written. So a part that a crash left
unwritten can be told from one that was removed.
"""

from collections.abc import Mapping
from typing import Any

from .files import Store, numbered
from .lookups import make_folder
from .records import ALLOCATIONS, SUBMISSIONS

SECOND_PARTS = {SUBMISSIONS: "jobs", ALLOCATIONS: "end"}


def second_part(folder: str, number: int) -> str:
    return numbered(folder, number, SECOND_PARTS[folder])


def stand_in(folder: str, number: int) -> str:
    return second_part(folder, number).removesuffix(".json") + ".pending"


def begin(store: Store, folder: str, number: int, record: Mapping[str, Any]) -> bool:
    """Write the first part, unless another writer has taken the number."""
    path = store.root / stand_in(folder, number)
    make_folder(path.parent)
    path.touch()
    if store.create(numbered(folder, number), record):
        return True
    if store.exists(second_part(folder, number)):  # otherwise its writer removes the stand-in
        path.unlink(missing_ok=True)
    return False


def finish(store: Store, folder: str, number: int, record: Mapping[str, Any]) -> None:
    store.create(second_part(folder, number), record)
    (store.root / stand_in(folder, number)).unlink(missing_ok=True)


def was_removed(store: Store, folder: str, number: int) -> bool:
    # Look for the part first, as a miss is slow, and again last, as it may be written right now.
    part = second_part(folder, number)
    return not any(map(store.exists, (part, stand_in(folder, number), part)))
