"""The keys that each release's `ppo_trainer` config has.

tests/support/release_keys.py writes the table from the real configs.
"""

import csv
from functools import cache
from pathlib import Path

from ...protocols.reading.field_types import release_of

TABLE = Path(__file__).with_suffix(".csv")
# Oldest first. Each stands for the unlisted releases of its line, as 0.4.1 does for 0.4.0.
LISTED = (
    "0.1",
    "0.2",
    "0.3.0.post1",
    "0.4.1",
    "0.5.0",
    "0.6.1",
    "0.7.0",
    "0.7.1",
    "0.8.0",
    "0.9.1",
)


def listed_release(version: str) -> str:
    """The listed release that is nearest to a version."""
    numbers = release_of(version)
    line = [each for each in LISTED if release_of(each)[:2] == numbers[:2]]
    earlier = [each for each in line or LISTED if release_of(each) <= numbers]
    return earlier[-1] if earlier else (line or LISTED)[0]


def keys_of(version: str) -> frozenset[str]:
    return _keys_by_release()[listed_release(version)]


@cache
def all_keys() -> frozenset[str]:
    """The keys that any release has."""
    return frozenset[str]().union(*_keys_by_release().values())


@cache
def _keys_by_release() -> dict[str, frozenset[str]]:
    keys: dict[str, set[str]] = {version: set() for version in LISTED}
    for row in csv.DictReader(TABLE.read_text().splitlines()):
        for version in LISTED[LISTED.index(row["first"]) : LISTED.index(row["last"]) + 1]:
            keys[version].add(row["key"])
    return {version: frozenset(each) for version, each in keys.items()}
