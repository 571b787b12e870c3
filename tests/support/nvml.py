"""Simulated GPUs behind the real pynvml: builds the stand-in library, and steers it."""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pynvml
import pytest

from . import fake_gpu

LIBRARY_NAME = "libnvidia-ml.so.1"
TRAINER = [sys.executable, fake_gpu.__file__]
CAPACITY_MIB = 40960
RESERVED_MIB = 490


def build_library(folder):
    library = Path(folder) / LIBRARY_NAME
    source = Path(__file__).with_name("fake_nvml.c")
    flags = ["-O2", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY_NAME}"]
    subprocess.run(["cc", *flags, "-o", library, source], check=True)
    return library


class FakeNvml:
    """Each change shows at once in every process. `gpus` are indices; the default is all."""

    def __init__(self, library, folder, gpu_count=12):
        self.library = library
        self.state_file = Path(folder) / "nvml.state"
        self.state_file.write_bytes(bytes(fake_gpu.State()))
        self._state = fake_gpu.mapped_state(self.state_file)
        self._state.driver_version = b"570.86.15"
        self._state.cuda_version = 12080
        for index, gpu in enumerate(self._state.gpus):
            gpu.uuid = f"GPU-{0xFA4E0000 + index:08x}-0000-4000-8000-{index:012x}".encode()
        self.set_gpu_count(gpu_count)
        self.set(name="NVIDIA A100-SXM4-40GB", capacity_mib=CAPACITY_MIB)
        self.set(reserved_mib=RESERVED_MIB, power_milliwatts=55_000)
        search_path = [str(library.parent), os.environ.get("LD_LIBRARY_PATH")]
        self.variables = {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
            fake_gpu.STATE_VARIABLE: str(self.state_file),
        }

    @property
    def env(self):
        """A whole environment for subprocesses: the present one, with these GPUs."""
        return {**os.environ, **self.variables}

    @property
    def uuids(self):
        return [gpu.uuid.decode() for gpu in self._state.gpus[: self._state.gpu_count]]

    def load_in_this_process(self):
        """A running process no longer reads LD_LIBRARY_PATH, but finds a loaded library."""
        ctypes.CDLL(str(self.library))

    def set_gpu_count(self, count):
        assert 0 <= count <= fake_gpu.MAX_GPUS
        self._state.gpu_count = count

    def set(self, gpus=None, **fields):
        """Set fields of fake_gpu.Gpu: name, capacity_mib, mig, base_mib, utilization_percent..."""
        for name, value in fields.items():
            assert name in dict(fake_gpu.Gpu._fields_), f"a GPU has no field {name}"
            for index in range(fake_gpu.MAX_GPUS) if gpus is None else gpus:
                stored = value.encode() if isinstance(value, str) else value
                setattr(self._state.gpus[index], name, stored)

    def hold(self, pid, mib, gpus=None, listed_as="compute"):
        """List `pid` with `mib` on each GPU while it lives. None takes it off them."""
        indices = range(self._state.gpu_count) if gpus is None else gpus
        fake_gpu.set_hold(self.state_file, pid, indices, mib, listed_as)

    def fail_init(self, error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
        self._state.init_error = error

    def fail_memory(self, gpus=None, error=pynvml.NVML_ERROR_GPU_IS_LOST):
        self.set(gpus, memory_error=error)

    def block_memory(self, seconds, gpus=None):
        """No query of memory, power or processes returns until this long from now."""
        self.set(gpus, blocked_until_ns=time.monotonic_ns() + int(seconds * 1e9))

    def unsupport(self, *readings, gpus=None):
        """Readings are "power", "utilization" and "processes"."""
        self.set(gpus, **{f"{name}_error": pynvml.NVML_ERROR_NOT_SUPPORTED for name in readings})

    def heal(self):
        """End every fault."""
        self._state.init_error = 0
        self.set(memory_error=0, power_error=0, utilization_error=0, processes_error=0)
        self.set(blocked_until_ns=0, memory_delay_ms=0, power_delay_ms=0, processes_delay_ms=0)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in NVML needs a C compiler")
    return build_library(tmp_path_factory.mktemp("nvml-library"))


@pytest.fixture
def nvml(nvml_library, tmp_path_factory, monkeypatch):
    """Twelve idle A100s, seen by every process that this test starts."""
    fake = FakeNvml(nvml_library, tmp_path_factory.mktemp("nvml"))
    for name, value in fake.variables.items():
        monkeypatch.setenv(name, value)
    yield fake
    fake.heal()
