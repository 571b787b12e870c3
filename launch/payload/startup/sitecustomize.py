"""Run by every Python that a trial or `measure` starts. It waits for verl to be imported.

verl before 0.6 ignores VERL_USE_EXTERNAL_MODULES, so a trial cannot rely on that. And a module
named there ends verl wherever it cannot be imported, which `measure` must not risk.
"""

import atexit
import importlib
import os
import sys
from contextlib import suppress

_HERE = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow the start of every Python
_PAYLOAD = os.path.dirname(_HERE)  # noqa: PTH120
_SIGNS_OF_A_SECRET = ("key", "token", "secret", "pass", "_pwd", "cred", "auth", "cookie", "_pat=")


class _MeasureFinder:
    """An import finder that starts the watch when verl is imported, and ignores any failure."""

    has_seen_verl = False

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name != "verl" or self.has_seen_verl:
            return
        self.has_seen_verl = True
        _install("rlvram_verl.watch")


class _TrialFinder:
    """An import finder that loads the hook before verl, Hydra or Ray, or else ends the process."""

    has_loaded = False

    def find_spec(self, name: str, *where: object) -> object:
        if name not in ("verl", "hydra", "ray") or self.has_loaded:
            return None
        sys.path.append(_PAYLOAD)
        try:
            patches = importlib.import_module("rlvram_verl.install").install()
        except Exception as error:
            sys.exit(
                f"rlvram: configuration error: rlvram's hook does not load in {sys.executable} "
                f"({error!r}), so no setting would arrive. It needs Python 3.9 or newer."
            )
        self.has_loaded = True
        return patches.find_spec(name, *where)  # Python does not ask a finder added meanwhile


def _install(module: str, *arguments: str) -> None:
    sys.path.append(_PAYLOAD)
    with suppress(Exception):
        importlib.import_module(module).install(*arguments)
    sys.path.remove(_PAYLOAD)


def _note_secrets(events: str) -> None:
    """Tell the supervisor what to take out of the log; see protocols/noted_secrets.py.

    It cannot see a process that ends at once, or what Python itself adds to the variables.
    """
    with suppress(Exception):
        options = (x for x in zip(sys.argv, sys.argv[1:]) if x[0][:2] == "--")
        words = [*map("=".join, (*os.environ.items(), *options)), *sys.argv[1:]]
        likely = {os.fsencode(word) for word in words if _may_hold_a_secret(word.lower())}
        path = os.path.join(os.path.dirname(events), ".draft-secrets")  # noqa: PTH118, PTH120
        with open(os.open(path, os.O_RDWR | os.O_APPEND), "r+b", buffering=0) as file:  # noqa: PTH123
            if new := likely.difference(file.read().split(b"\0")):
                file.write(b"\0".join([*new, b""]))


def _may_hold_a_secret(word: str) -> bool:
    name, sign, value = word.partition("=")
    has_password = "://" in value and "@" in value
    is_named_so = any(each in name + sign for each in _SIGNS_OF_A_SECRET)
    return len(value) >= 8 and (has_password or is_named_so or value.startswith(("sk-", "hf_")))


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
    _finder = _TrialFinder() if "RLVRAM_SCRIPT" in os.environ else _MeasureFinder()
    sys.meta_path.insert(0, _finder)  # type: ignore[arg-type]
    if "RLVRAM_ENDINGS" in os.environ:
        _install("rlvram_endings", os.environ["RLVRAM_ENDINGS"])
    if "RLVRAM_EVENTS" in os.environ:
        atexit.register(_note_secrets, os.environ["RLVRAM_EVENTS"])
    _run_the_hidden_sitecustomize()
