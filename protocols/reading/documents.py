"""Read JSON and YAML documents. Duplicate keys are refused, and size and nesting are limited."""

import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ..errors import InputError, Problem
from .encoding import MAX_FILE_BYTES, decode, read_bytes
from .field_types import parse_flag

MAX_DEPTH = 20
MAX_VALUES = 1_000_000
MAX_YAML_CHARACTERS = 2**20
_TOO_MANY_VALUES = f"holds more than the limit of {MAX_VALUES:,} values"
_TOO_DEEP = f"nests deeper than the limit of {MAX_DEPTH} levels."
_SURROGATE = re.compile("[\ud800-\udfff]")


class WrittenFloat(float):
    """A number that remembers its spelling, so that `version: 1.10` stays "1.10" as text."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def read_document(path: Path, allow_empty: bool = False) -> dict[str, Any]:
    return parse_document(read_bytes(path), path, allow_empty)


def parse_document(
    content: bytes, path: Path, allow_empty: bool = False, is_stored: bool = False
) -> dict[str, Any]:
    place = str(path)
    text = decode(content, place, is_stored)
    if not text.strip() and not allow_empty:
        raise InputError(Problem(place, "is empty.", "check that it is the right file."))
    try:
        if path.suffix.lower() == ".json" and text.strip():
            document = json.loads(text, object_pairs_hook=_unique_mapping, parse_float=WrittenFloat)
        elif len(text) > MAX_YAML_CHARACTERS:
            raise ValueError("is over the 1 MiB limit for YAML; move the configurations to a table")
        else:
            document = yaml.load(text, _Loader)
        _check_values(document)
    except json.JSONDecodeError as error:
        place += f", line {error.lineno}, column {error.colno}"
        fix = "use straight double quotes, with no comments and no comma before a closing bracket."
        fix = _no_break_space_fix(text, error.lineno) or fix
        raise InputError(Problem(place, f"is not valid JSON ({error.msg}).", fix)) from None
    except yaml.YAMLError as error:
        fix = "indent with spaces, and quote text that holds ':', '#' or '%'."
        if mark := getattr(error, "problem_mark", None):
            place += f", line {mark.line + 1}"
            fix = _no_break_space_fix(text, mark.line + 1) or fix
        cause = f"is not valid YAML ({getattr(error, 'problem', None) or error})."
        raise InputError(Problem(place, cause, fix)) from None
    except RecursionError:
        raise InputError(Problem(place, _TOO_DEEP, "check that it is the right file.")) from None
    except (ValueError, TypeError) as error:
        raise InputError(Problem(place, f"{error}.", "correct the file.")) from None
    if document is None and allow_empty:
        return {}
    if not isinstance(document, dict):
        raise InputError(Problem(place, "holds no keys and values.", "write it as a mapping."))
    return document


def _no_break_space_fix(text: str, line: int) -> str | None:
    """Point out no-break spaces, which are invisible. YAML may report the line after theirs."""
    if "\xa0" in "".join(text.split("\n")[max(0, line - 2) : line]):
        return "replace the no-break spaces on this line and the one before with plain spaces."
    return None


def _unique_mapping(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"has the duplicate key {key!r}; keep one of them")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader, changed so that keys, `no`, `0123`, `1:30:00` and dates stay text.

    A YAML 1.2 loader would not do: it reads the commit `0123` as 123, and version `1.10` as 1.1.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    # Only what JSON can hold: an explicit tag such as !!binary is refused.
    yaml_constructors: ClassVar[dict[Any, Any]] = {
        tag: constructor
        for tag, constructor in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":int", ":str", ":seq", ":map"))
    }
    merged_values = 0

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            return super().construct_mapping(node)  # raises, with the line
        # PyYAML's own merging copies nodes without a limit, and lets a duplicate key pass.
        inherited: dict[str, Any] = {}
        own = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"has a key that is not text on line {key.start_mark.line + 1}")
            if key.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    inherited = self._merged(source) | inherited
            else:
                own.append((key.value, self.construct_object(value, deep=True)))
        return inherited | _unique_mapping(own)

    def _merged(self, node: yaml.Node) -> dict[str, Any]:
        mapping = self.construct_object(node, deep=True)
        if not isinstance(mapping, dict):
            raise ValueError(f"has no mapping to merge on line {node.start_mark.line + 1}")
        self.merged_values += len(mapping)
        if self.merged_values > MAX_VALUES:
            raise ValueError(_TOO_MANY_VALUES)
        return mapping


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"0|-?[1-9][0-9]{0,17}",
    "float": r"-?([0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:bool", lambda _, node: parse_flag(node.value))
_Loader.add_constructor("tag:yaml.org,2002:float", lambda _, node: WrittenFloat(str(node.value)))


def _check_values(document: Any) -> None:
    """Check the limits on depth and size. A YAML alias counts each time that it is used."""
    level, count, characters = [document], 0, 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict | list):
                below.extend([*value, *value.values()] if isinstance(value, dict) else value)
                count += len(value)
            elif isinstance(value, str):
                characters += len(value)
                if _SURROGATE.search(value):
                    raise ValueError(f"holds broken Unicode in {value[:40]!r}")
            elif isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"holds {value}, which is no finite number")
            if count > MAX_VALUES:
                raise ValueError(_TOO_MANY_VALUES)
            if characters > MAX_FILE_BYTES:
                raise ValueError(f"holds more than the limit of {MAX_FILE_BYTES >> 20} MiB of text")
        if not below:
            return
        level = below
    raise RecursionError
