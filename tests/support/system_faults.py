"""Builds system_faults.c and cached_misses.c, and works their switches."""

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


class CachedMisses:
    """Processes with these variables are on a node that looked for some paths too early."""

    def __init__(self, library, folder):
        self._folder = folder
        self.variables = {"LD_PRELOAD": str(library), "CACHED_MISSES": str(folder)}

    def hide(self, *paths):
        """These, and no others."""
        shutil.rmtree(self._folder)
        self._folder.mkdir()
        for path in paths:
            misses = self._folder / str(path.parent.stat().st_ino)
            misses.mkdir(exist_ok=True)
            (misses / path.name).touch()


def _build(name, tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("injecting faults needs a C compiler")
    library = tmp_path_factory.mktemp(name) / f"{name}.so"
    source = Path(__file__).with_name(f"{name}.c")
    subprocess.run(["cc", "-Wall", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


@pytest.fixture(scope="session")
def system_faults_library(tmp_path_factory):
    return _build("system_faults", tmp_path_factory)


@pytest.fixture(scope="session")
def cached_misses(tmp_path_factory):
    library = _build("cached_misses", tmp_path_factory)
    return CachedMisses(library, tmp_path_factory.mktemp("misses"))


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
