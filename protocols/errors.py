"""The one error that users see: a list of problems, each with its place and its fix."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Problem:
    """One mistake: where it is, what is wrong, and how to fix it."""

    place: str
    cause: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}" + (f" Fix: {self.fix}" if self.fix else "")


class InputError(Exception):
    """Bad input. The command line prints its problems and exits with 2."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = list(dict.fromkeys(problems))

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def refuse(problems: Iterable[Problem]) -> None:
    """Raise all the problems at once, if there are any."""
    if found := list(problems):
        raise InputError(*found)


def map_or_refuse(function: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """Like `map`, but it goes on after an InputError, and then raises all the problems at once."""
    results, problems = [], []
    for each in zip(*arguments, strict=True):
        try:
            results.append(function(*each))
        except InputError as error:
            problems += error.problems
    refuse(problems)
    return results


def nearest(word: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The known word that is most like `word`, for a "did you mean"."""
    import difflib

    matches = difflib.get_close_matches(word[:100], list(known), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def first_line(error: Exception) -> str:
    """Shorten a library's error message to one line, for use in a Problem."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
