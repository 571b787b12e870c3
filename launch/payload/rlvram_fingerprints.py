"""Tell whether verl, a model or a data file is still the same. Standard library only.

Only content counts, so a copy or a `touch` changes nothing. A large file is sampled, not read.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

PACKAGES = ("torch", "vllm", "sglang", "transformers", "megatron_core", "flash_attn")

_MAX_WHOLE_FILE_BYTES = 16 * 2**20
_SAMPLES, _SAMPLE_BYTES = 32, 2**14
_SOURCE_SUFFIXES = (".py", ".yaml", ".yml")
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".model", ".jinja", ".py", ".tiktoken")
_MAX_OTHER_FILES = 200  # a folder of unknown use may hold a million images
_DISTRIBUTION = re.compile(rf"(?i)({'|'.join(PACKAGES)})-.*\.(dist|egg)-info")


def fingerprint(kind: str, paths: Sequence[str]) -> str | None:
    """Hash the content of the paths. None if one of them cannot be read here."""
    digest = hashlib.sha256()
    try:
        for path in paths:
            for piece in _pieces(kind, Path(path)):
                digest.update(b"%d:%b" % (len(piece), piece))
    except OSError:
        return None
    return digest.hexdigest()


def _pieces(kind: str, path: Path) -> Iterator[bytes]:
    if kind == "hub model":
        yield (path / "refs" / "main").read_bytes().strip()
    elif kind == "packages":
        names = (entry.name for entry in path.iterdir())
        yield from map(os.fsencode, sorted(filter(_DISTRIBUTION.fullmatch, names)))
    elif path.is_dir():
        for file in sorted(_files(kind, path)):
            yield os.fsencode(file.relative_to(path))
            yield from _content(file)
    else:
        yield from _content(path)


def modules_in(package: Path) -> Iterator[Path]:
    """List a package's importable files. A tracker may save copies of the code below it."""
    for folder, below, names in os.walk(package):
        below[:] = filter(str.isidentifier, below)
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _files(kind: str, folder: Path) -> Iterator[Path]:
    """List the files that a run loads from a folder. It may write logs and caches beside them."""
    files: Iterable[Path]
    if kind == "verl":
        files = (
            f for f in folder.rglob("*") if f.suffix in _SOURCE_SUFFIXES or f.name == "version"
        )
    elif kind == "model":
        files = (f for f in folder.iterdir() if f.suffix in _MODEL_SUFFIXES)
    elif kind == "code":
        files = modules_in(folder)
    elif kind == "other":
        files = sorted(folder.glob("[!.]*"))[:_MAX_OTHER_FILES]
    else:
        files = (f for f in folder.rglob("*") if not f.name.startswith(("cache-", ".")))
    return filter(Path.is_file, files)


def _content(path: Path) -> Iterator[bytes]:
    size = path.stat().st_size
    yield b"%d" % size
    if not path.is_file():  # a pipe would never end
        return
    with path.open("rb") as file:
        if size <= _MAX_WHOLE_FILE_BYTES:
            yield file.read()
            return
        for number in range(_SAMPLES):  # the samples include the file's header and footer
            file.seek(number * (size - _SAMPLE_BYTES) // (_SAMPLES - 1))
            yield file.read(_SAMPLE_BYTES)
