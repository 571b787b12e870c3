"""Run by every Python that `measure`'s command starts. It waits for verl to be imported.

A module named in VERL_USE_EXTERNAL_MODULES ends verl wherever it cannot be imported. This one is
named nowhere: a process that cannot find it runs without it.
"""

import importlib
import os
import sys
from contextlib import suppress

_HERE = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow the start of every Python


class _VerlNotice:
    """An import finder that finds nothing."""

    has_seen_verl = False

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name != "verl" or self.has_seen_verl:
            return
        self.has_seen_verl = True
        payload = os.path.dirname(_HERE)  # noqa: PTH120
        sys.path.append(payload)
        with suppress(Exception):
            importlib.import_module("rlvram_verl_watch").install()
        sys.path.remove(payload)


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _VerlNotice())
    _run_the_hidden_sitecustomize()
