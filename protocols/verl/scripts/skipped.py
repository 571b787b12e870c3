"""The commands that a trial leaves out of a script, and whether verl would miss them."""

from collections.abc import Iterator
from pathlib import Path

from ...errors import Problem
from .reading import Script


def skipped_commands(script: Script) -> list[str]:
    return []


def foreseen_programs(script: Script) -> set[str]:
    return set()


def allowed_before_launch(script: Script) -> list[list[str]]:
    return []


def possible_writers(script: Script, path: Path) -> list[str]:
    return []


def dependency_problems(script: Script) -> Iterator[Problem]:
    yield from ()
