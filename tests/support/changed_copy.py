"""A copy of rlvram with small edits, to show what a change in one place does."""

import os
import shutil
from pathlib import Path

import rlvram

PACKAGE = Path(rlvram.__file__).parent


def changed_copy(folder, edits=(), new_files=()):
    """`edits` are (file, old, new). Returns an environment whose processes all use the copy."""
    copy = folder / "copy/rlvram"
    for layer in PACKAGE.glob("*/__init__.py"):
        shutil.copytree(layer.parent, copy / layer.parent.name)
    for module in PACKAGE.glob("*.py"):
        shutil.copy(module, copy)
    for name, old, new in edits:
        text = (copy / name).read_text()
        assert text.count(old) == 1, f"{name} does not hold {old!r} once"
        (copy / name).write_text(text.replace(old, new))
    for name, text in dict(new_files).items():
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text(text)
    return os.environ | {"PYTHONPATH": str(copy.parent)}
