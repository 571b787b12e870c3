"""Start main.py in the site's Python or container, where rlvram need not be installed."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules would hide others of their names
    # An empty package, since rlvram's own needs Python 3.10, and an image may have 3.9.
    package = sys.modules["rlvram"] = ModuleType("rlvram")
    package.__path__ = [str(Path(__file__).absolute().parents[2])]
    sys.exit(importlib.import_module("rlvram.launch.trial.main").main(sys.argv[1:]))
