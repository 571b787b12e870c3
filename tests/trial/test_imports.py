"""The gate runs in the user's environment, which has none of rlvram's dependencies."""

import subprocess
import sys

from rlvram.protocols.planning.pins import PACKAGE

PROGRAM = """
import sys, types
sys.modules["rlvram"] = types.ModuleType("rlvram")
sys.modules["rlvram"].__path__ = sys.argv[1:]
import rlvram.launch.trial.main
print(*sorted(name for name in sys.modules if name.startswith("rlvram.frameworks")))
"""


def test_the_gate_needs_only_the_standard_library_and_one_module_about_verl():
    loaded = subprocess.check_output([sys.executable, "-IS", "-c", PROGRAM, PACKAGE], text=True)
    assert loaded.split() == [
        "rlvram.frameworks",
        "rlvram.frameworks.verl",
        "rlvram.frameworks.verl.launch_signs",
    ]
