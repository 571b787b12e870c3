"""Call a function that uses verl's real workers in a process of its own, without Ray."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from rlvram.frameworks.verl import cpu
from rlvram.launch.environment import PAYLOAD

from .verl import NEWEST, verl_folder

_CALL = """
import importlib, json, sys
import verl  # it loads the hook, and with it the platform for a CPU
module, function, arguments, answer = sys.argv[1:]
found = getattr(importlib.import_module(module), function)(*json.loads(arguments))
json.dump(found, open(answer, "w"))
"""


def call(module, function, *arguments):
    """`module` is named from the folder tests. The arguments and the result are JSON."""
    paths = [verl_folder(NEWEST), PAYLOAD, Path(__file__).parents[1]]
    variables = cpu.variables(SimpleNamespace(gpu_count=1)) | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "VERL_USE_EXTERNAL_MODULES": "rlvram_verl_hook",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    with tempfile.NamedTemporaryFile("r") as answer:
        words = [module, function, json.dumps(arguments, default=str), answer.name]
        subprocess.run(
            [sys.executable, "-c", _CALL, *words], env=os.environ | variables, check=True
        )
        return json.load(answer)


def one_probe(model, overrides, probe):
    """Measure a Probe of an actor's stage in a process that ran no other, nor Ray or vLLM."""
    return call("support.local_workers", "one_probe", model, overrides, probe)
