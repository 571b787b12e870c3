"""The value of each of verl's keys, from overrides or from a composed config."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

import yaml

from ....protocols.errors import Problem, nearest, refuse
from ....protocols.reading.field_types import parse_flag, parse_integer, parse_number
from ....shell.unknown import UNKNOWN, shown, unknown_source
from ..overrides import Overrides

T = TypeVar("T")
_NULLS = ("null", "none", "???")


class Values:
    """Each key's text, given or default. Only a key that is read can become a problem."""

    def __init__(self, given: Mapping[str, str], defaults: Mapping[str, str]) -> None:
        self.given, self._defaults = dict(given), defaults
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        self.differences: list[str] = []
        self._interpolated: dict[str, str] = {}  # OmegaConf takes milliseconds for each

    def has(self, key: str) -> bool:
        """Whether the key was given a value, readable or not."""
        return key in self.given and self.peek(key) != ""

    def last_given(self, *keys: str) -> str:
        """Of several keys for one setting, the one that was given last, or else the first."""
        return next((key for key in reversed(self.given) if key in keys and self.has(key)), keys[0])

    def peek(self, key: str) -> str | None:
        """Empty for null, and None for a value that cannot be read."""
        text = self._resolved(key)
        if not text or UNKNOWN in text:
            return None
        return "" if text.lower() in _NULLS else text

    def text(self, key: str) -> str:
        """Empty for null, and for a value that cannot be read, which is reported."""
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
        """Null gives `fallback`. So does a bad value, which is reported."""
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

    def number(self, key: str, fallback: float = 0) -> float:
        return self.typed(key, parse_number, fallback)

    def _resolved(self, key: str) -> str:
        text = self.given.get(key, self._defaults.get(key, "null"))
        if "${" not in text or UNKNOWN in text:
            return text
        if key not in self._interpolated:
            self._interpolated[key] = self._interpolate(key)
        return self._interpolated[key]

    def _interpolate(self, key: str) -> str:
        from omegaconf import OmegaConf
        from omegaconf.errors import OmegaConfBaseException

        try:
            return _text(OmegaConf.select(self._config, key, default=""))
        except (OmegaConfBaseException, RecursionError):
            return ""

    @cached_property
    def _config(self) -> Any:
        """For OmegaConf, which resolves `${...}` as it does in verl."""
        from omegaconf import OmegaConf

        tree: dict[str, Any] = {}
        for key, text in {**self._defaults, **self.given}.items():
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


def from_overrides(arguments: Iterable[str]) -> dict[str, str]:
    """Each key's text, in the order of their last mention. An unknown word is its own key."""
    given: dict[str, str] = {}
    malformed = []
    for argument, key, value, removes in Overrides(arguments).entries:
        for leaf, text in _leaves(key, "null" if removes else value or ""):
            given.pop(leaf, None)
            given[leaf] = text
        if value is None and key and not (removes or UNKNOWN in key or key.startswith("-")):
            malformed.append(argument)
    refuse(Problem(repr(each), "is no Hydra override.", "write KEY=VALUE.") for each in malformed)
    return given


def from_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    given: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            given |= from_config(value, f"{prefix}{key}.")
        else:
            given[f"{prefix}{key}"] = _text(value)
    return given


def _leaves(key: str, text: str) -> Iterable[tuple[str, str]]:
    """An override may set a whole section, as in rollout={n:4,enforce_eager:true}."""
    if text.startswith("{") and len(text) < 2000:
        try:
            section = yaml.load(shown(text).replace(":", ": "), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError):
            section = None
        if isinstance(section, dict) and "*" not in text:  # no YAML alias, which could loop
            return from_config(section, f"{key}.").items()
    return [(key, text)]


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return "null" if value is None else str(value)


def misspellings(arguments: Iterable[str], known_keys: Iterable[str]) -> Iterator[Problem]:
    """A misspelt key would silently leave its default in force. With `+`, a new key is meant."""
    leaves: dict[str, list[str]] = {}
    for key in known_keys:
        section, _, leaf = key.rpartition(".")
        leaves.setdefault(section, []).append(leaf)
    for each in Overrides(arguments).entries:
        section, _, leaf = each.key.rpartition(".")
        known = leaves.get(section, [])
        if leaf in known or not re.fullmatch(r"\w+", leaf) or each.argument.startswith("+"):
            continue
        if similar := nearest(leaf, known, cutoff=0.92):
            fix = f"did you mean {section}.{similar}?"
            yield Problem(each.key, "is not one of verl's keys.", fix)
