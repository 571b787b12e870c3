"""The script that sets up a checkout. CI itself is the test of its real installs."""

import re
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).parents[1]
BOOTSTRAP = runpy.run_path(str(CHECKOUT / "bootstrap"))


@pytest.mark.parametrize(
    ("command", "extras"),
    [
        ("run quickstart", ["trl"]),
        ("run --out here trl.yaml", ["trl"]),
        ("doctor trl.json", ["trl"]),
        ("run verl.json", []),
        ("run quickstart_verl", ["verl-cpu"]),
        ("doctor cpu.yaml", ["verl-cpu"]),
        ("prepare quickstart_verl", ["data", "verl-cpu"]),
        ("run command.json", []),
        ("run commented.yaml", []),
        ("run quickstart_verl --site=own.yaml", []),
        ("run host_capacity", []),
        ("run quickstart --rehearse", []),
        ("plan quickstart", []),
        ("prepare host_capacity", ["data"]),
    ],
)
def test_torch_is_installed_only_for_what_needs_it(tmp_path, monkeypatch, command, extras):
    monkeypatch.chdir(tmp_path)
    Path("trl.yaml").write_text("Trainer: TRL\n", encoding="utf-16")
    Path("trl.json").write_text('{"trainer": "trl"}')
    Path("verl.json").write_text('{"trainer": "verl", "scope": "unlike trl"}')
    Path("commented.yaml").write_text("trainer: verl  # or trainer: trl\n# device: host\n")
    Path("own.yaml").write_text("partition: cpu\npython: /opt/verl/bin/python\n")
    Path("cpu.yaml").write_text("device: host\n")
    Path("command.json").write_text('{"trainer": {"command": ["true"]}, "device": "host"}')
    assert BOOTSTRAP["extras_for"](command.split()) == extras


def test_a_folder_in_the_way_is_named_and_left_alone(tmp_path):
    shutil.copy(CHECKOUT / "bootstrap", tmp_path)
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/mine").touch()
    argv = [sys.executable, tmp_path / "bootstrap", "plan", "quickstart", "--json"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert "remove that folder" in done.stderr
    assert (tmp_path / ".venv/mine").exists()


def test_the_lock_pins_every_requirement_and_names_no_index():
    lines = re.findall(r"^[^#\s].*", (CHECKOUT / "requirements.lock").read_text(), re.MULTILINE)
    assert all(re.match(r"[\w.-]+==[\w.]+( ;|$)", line) for line in lines)
    pins = {
        pin.name: next(iter(pin.specifier)).version
        for pin in map(Requirement, lines)
        if not pin.marker or pin.marker.evaluate()
    }
    extras = BOOTSTRAP["LOCKED_EXTRAS"]
    for wanted in map(Requirement, metadata.requires("rlvram")):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": e}) for e in extras):
            assert pins[canonicalize_name(wanted.name)] in wanted.specifier
