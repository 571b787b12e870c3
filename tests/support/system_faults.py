"""Builds system_faults.c, and works its switches."""

import shutil
import subprocess
from pathlib import Path

import pytest


class SystemFaults:
    def __init__(self, folder):
        self._folder = folder

    def switch_on(self, name, text=""):
        draft = self._folder / "draft"
        draft.write_text(str(text))
        draft.replace(self._folder / name)

    def switch_off(self, name):
        (self._folder / name).unlink(missing_ok=True)

    def is_on(self, name):
        """A kill switches itself off."""
        return (self._folder / name).exists()


@pytest.fixture(scope="session")
def system_faults_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("injecting faults needs a C compiler")
    library = tmp_path_factory.mktemp("system-faults") / "system_faults.so"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-Wall", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture
def faults(system_faults_library, study, tmp_path_factory):
    """The study's campaign folder is the disk."""
    folder = tmp_path_factory.mktemp("switches")
    study.variables |= {
        "LD_PRELOAD": str(system_faults_library),
        "SYSTEM_FAULTS": str(folder),
        "SYSTEM_FAULTS_DISK": str(study.out),
    }
    return SystemFaults(folder)
