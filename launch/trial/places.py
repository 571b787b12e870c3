"""Where a gated shell is: on the node, or in a container that the script started."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ...shell.trial.words import values_of
from ...shell.trial.wrappers import Wrapped


@dataclass(frozen=True)
class Place:
    """The default is the node itself."""

    container: list[str] = field(default_factory=list)  # the words that enter it
    folder: str = ""  # in which they start
    variables: dict[str, str] = field(default_factory=dict)  # those that they need
    binds: list[tuple[Path, Path]] = field(default_factory=list)  # on the node, and inside

    def on_node(self, path: Path) -> Path:
        """The file that an absolute path names here, with no links."""
        for outside, inside in sorted(self.binds, key=lambda bind: -len(bind[1].parts)):
            if inside in (path, *path.parents):
                return Path(os.path.realpath(outside / path.relative_to(inside)))
        return Path(os.path.realpath(path))


def container_place(
    wrapped: Wrapped, folder: str, environment: dict[str, str], shared: list[str]
) -> Place:
    """Apptainer as the script calls it. It also sees `shared`, and cannot write to its image."""
    *words, image = wrapped.prefix
    is_overlay = False
    for at, word in enumerate(words):
        if word in ("-w", "--writable"):
            words[at] = "--writable-tmpfs"
        elif is_overlay or word.startswith("--overlay="):
            words[at] = ",".join(re.sub(r"(:r[ow])?\Z", ":ro", x, count=1) for x in word.split(","))
        is_overlay = word in ("-o", "--overlay")
    for path in shared:
        quoted = path.replace('"', '""')  # --mount reads CSV
        words += ["--mount", f'type=bind,"source={quoted}","destination={quoted}"']
    lists = values_of(wrapped.options, "-B --bind")
    lists += [environment.get(f"{name}_BIND", "") for name in ("APPTAINER", "SINGULARITY")]
    specs = [spec.split(":") for text in lists for spec in text.split(",") if spec]
    binds = [
        (Path(folder, spec[0]), Path(folder, spec[1] if spec[1:] else spec[0])) for spec in specs
    ]
    needed = ("APPTAINER", "SINGULARITY", "PATH")
    variables = {name: value for name, value in environment.items() if name.startswith(needed)}
    return Place([*words, image], folder, variables, binds)
