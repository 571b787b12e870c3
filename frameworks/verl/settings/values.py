"""The value of each of verl's keys, from its defaults, a config and overrides.

Both readers of settings use this: settings/reading.py for predictions, and scripts/settings.py.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import yaml

from ....protocols.configuration import MEMORY_SETTINGS
from ....protocols.errors import Problem, nearest
from ....protocols.reading.field_types import parse_flag, parse_integer
from ....shell.unknown import UNKNOWN, shown, unknown_source
from ..keys import COLUMN_KEYS, VERL_DEFAULTS
from ..overrides import Override, Overrides

T = TypeVar("T")
# The usual key of each column that decides memory.
KEY = {column: keys[0] for column, keys in COLUMN_KEYS.items() if column in MEMORY_SETTINGS}
_KNOWN_KEYS = [key.rpartition(".") for key in (*KEY.values(), *VERL_DEFAULTS)]
_NULLS = ("null", "none", "???")


class Values(Mapping[str, str]):
    """A launch's settings. As a mapping, it holds the keys that were set to anything but null.

    Nothing here raises for a bad value. A typed read returns its fallback and adds to `problems`,
    so a key that nothing reads causes no problem.
    """

    def __init__(self, given: Mapping[str, str], defaults: Mapping[str, str]) -> None:
        self.given = dict(given)  # as written, with nulls, in the order of their last mention
        self.defaults = defaults
        self.added: set[str] = set()  # the keys that an override with a + brought
        self.problems: list[Problem] = []
        self.notes: list[str] = []  # what the readers assumed, as sentences for the user
        self.differences: list[str] = []  # assumptions that widen a prediction's bounds
        self._interpolated: dict[str, str] = {}  # OmegaConf takes milliseconds for each

    def overridden_by(self, overrides: Overrides) -> "Values":
        """A copy with these overrides on top. A word that cannot be read becomes its own key."""
        values = Values(self.given, self.defaults)
        values.problems = [*self.problems, *filter(None, map(_spelling_problem, overrides.entries))]
        values.added = set(self.added)
        for argument, key, value, removes in overrides.entries:
            text = "null" if removes else value or ""
            leaves = {key: text}
            # An override may set a section, as rollout={n:4} does. A YAML alias could form a loop.
            if text.startswith("{") and len(text) < 2000 and "*" not in text:
                with suppress(yaml.YAMLError, RecursionError):
                    section = yaml.load(shown(text).replace(":", ": "), yaml.BaseLoader)
                    leaves = flattened(section, f"{key}.") if isinstance(section, dict) else leaves
            if argument.startswith("+"):
                values.added |= leaves.keys() - values.given.keys()
            for leaf, text in leaves.items():
                values.given.pop(leaf, None)
                values.given[leaf] = text
        values.given.pop("", None)
        return values

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self.given and self.peek(key) != ""

    def __getitem__(self, key: str) -> str:
        if key not in self:
            raise KeyError(key)
        return self.peek(key) or UNKNOWN

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.given if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def peek(self, key: str) -> str | None:
        """The key's text or default: "" for null, and None if it cannot be read."""
        text = self._resolved(key)
        if not text or UNKNOWN in text:
            return None
        return "" if text.lower() in _NULLS else text

    def text(self, key: str) -> str:
        """Like `peek`, but a value that cannot be read gives "" and a problem."""
        if (text := self.peek(key)) is not None:
            return text
        written, resolved = self.given.get(key, ""), self._resolved(key)
        cause = f"is {shown(written)[:80]}, which only running verl would resolve."
        if UNKNOWN in resolved:
            cause = f"{unknown_source(resolved)}."
        fix = f"add {key}=VALUE to this command."
        self.problems.append(Problem(key, cause if written else "is empty.", fix))
        return ""

    def typed(self, key: str, parse: Callable[[str], T], fallback: T) -> T:
        """The parsed value. Null gives `fallback`, and a bad value gives it with a problem."""
        text = self.text(key)
        try:
            return parse(text) if text else fallback
        except ValueError as error:
            self.problems.append(Problem(key, f"is {text[:80]!r}.", f"it {error}."))
            return fallback

    def flag(self, key: str, fallback: bool = False) -> bool:
        return self.typed(key, parse_flag, fallback)

    def count(self, key: str, fallback: int = 0) -> int:
        return self.typed(key, parse_count, fallback)

    def size(self, key: str) -> int:
        """An integer for which 0, a negative one and null all mean "none", and give 0."""
        return max(0, self.typed(key, parse_integer, 0))

    def _resolved(self, key: str) -> str:
        text = self.given.get(key, self.defaults.get(key, "null"))
        if "${" not in text or UNKNOWN in text:
            return text
        if key not in self._interpolated:
            from omegaconf import OmegaConf
            from omegaconf.errors import OmegaConfBaseException

            try:
                self._interpolated[key] = _text(OmegaConf.select(self._config, key, default=""))
            except (OmegaConfBaseException, RecursionError):
                self._interpolated[key] = ""
        return self._interpolated[key]

    @cached_property
    def _config(self) -> Any:
        """The keys as a tree, in which OmegaConf resolves `${...}` as it does in verl."""
        from omegaconf import OmegaConf

        tree: dict[str, Any] = {}
        for key, text in {**self.defaults, **self.given}.items():
            *sections, leaf = key.split(".")
            node = tree
            for section in sections:
                if not isinstance(node.get(section), dict):
                    node[section] = {}
                node = node[section]
            # The job's environment is not this one, so oc.env must stay unresolved.
            node[leaf] = text.replace("oc.env:", "job.env:")
        return OmegaConf.create(tree)


def parse_count(text: str) -> int:
    if not 0 < (count := parse_integer(text)) <= 10**9:
        raise ValueError("should be between 1 and 1,000,000,000")
    return count


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """The text of each value in a nested config, by dotted key."""
    texts: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            texts |= flattened(value, f"{prefix}{key}.")
        else:
            texts[f"{prefix}{key}"] = _text(value)
    return texts


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return "null" if value is None else str(value)


def _spelling_problem(override: Override) -> Problem | None:
    """Find a word that is no override, or a misspelt key, which would leave a default in force."""
    argument, key, value, removes = override
    if value is None and key and not (removes or UNKNOWN in key or key.startswith("-")):
        return Problem(repr(argument), "is no Hydra override.", "write KEY=VALUE.")
    section, _, leaf = key.rpartition(".")
    known = [name for its_section, _, name in _KNOWN_KEYS if its_section == section]
    if leaf in known or not re.fullmatch(r"\w+", leaf) or argument.startswith("+"):
        return None  # a + asks for a new key
    if similar := nearest(leaf, known, cutoff=0.92):
        return Problem(key, "is not one of verl's keys.", f"did you mean {section}.{similar}?")
    return None
