"""Keep secrets out of the protocols that rlvram writes, and put them back when one is read.

The protocol holds a placeholder. The value lies in a private folder beside the protocol.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .errors import Problem
from .schema import Protocol
from .secrets import PLACEHOLDER_PREFIX, remember, remember_values, replaced_words

FOLDER = ".rlvram-secrets"
_PLACEHOLDER = re.compile(rf"{PLACEHOLDER_PREFIX}[0-9a-f]{{16}}")
_KEYS_WITH_WORDS = ("script", "script_allow", "verl_overrides", "command")


def concealed(document: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Replace each secret in a protocol by a placeholder, and store the secret under `folder`."""
    return _with_words(
        document, lambda words: replaced_words(words, lambda s: keep(s, folder).name)
    )


def revealed(protocol: Protocol, folder: Path) -> Protocol:
    """Undo `concealed`. A placeholder stays if its value cannot be read: an audit needs none."""

    def value_of(placeholder: re.Match[str]) -> str:
        try:
            value = os.fsdecode((folder / FOLDER / placeholder[0]).read_bytes())
        except OSError:
            return placeholder[0]
        remember_values([value])
        return value

    def reveal(words: list[str]) -> list[str]:
        words = [_PLACEHOLDER.sub(value_of, word) for word in words]
        remember(words)
        return words

    written = _words_of(protocol)
    if (whole := _with_words(written, reveal)) == written:
        return protocol
    return Protocol.model_validate(protocol.model_dump(by_alias=True, exclude_unset=True) | whole)


def missing_secrets(protocol: Protocol, path: Path) -> Iterator[Problem]:
    """Report each placeholder whose secret `revealed` could not read."""
    for placeholder in dict.fromkeys(_PLACEHOLDER.findall(str(_words_of(protocol)))):
        file = path.parent / FOLDER / placeholder
        cause = f"has a placeholder for a secret, but {file} cannot be read."
        fix = "write the secret into that file, with no newline, readable only by you."
        yield Problem(str(path), cause, fix)


def keep(secret: str, folder: Path) -> Path:
    """Store a secret in a private file under `folder`. Equal secrets get the same file name."""
    content = os.fsencode(secret)
    # The name is public, so a slow hash keeps the secret from being guessed.
    digest = hashlib.pbkdf2_hmac("sha256", content, PLACEHOLDER_PREFIX.encode(), 200_000)
    path = folder / FOLDER / f"{PLACEHOLDER_PREFIX}{digest.hex()[:16]}"
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (path.parent / ".gitignore").write_text("*\n")
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(content)
        Path(draft.name).replace(path)
    return path


def _words_of(protocol: Protocol) -> dict[str, Any]:
    return protocol.model_dump(include={"trainer", *_KEYS_WITH_WORDS}, exclude_unset=True)


def _with_words(
    document: Mapping[str, Any], change: Callable[[list[str]], list[str]]
) -> dict[str, Any]:
    """Apply `change` to each command line in a protocol."""
    changed = dict(document)
    for key, value in document.items():
        if key == "trainer" and isinstance(value, dict):
            changed[key] = _with_words(value, change)
        elif key in _KEYS_WITH_WORDS and isinstance(value, list):
            changed[key] = change(value)
    return changed
