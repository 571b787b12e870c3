"""The real pynvml, on the stand-in library."""

import os
import subprocess
import threading

import pynvml
import pytest

from rlvram.monitors.devices.base import DeviceError
from rlvram.monitors.devices.nvidia import NvidiaSource
from rlvram.monitors.idle import IdleWatch
from rlvram.monitors.process_tree import ProcessTree
from rlvram.monitors.sampling.foreign_processes import ForeignWatch

pytestmark = pytest.mark.nvml


@pytest.fixture
def source(nvml):
    nvml.load_in_this_process()
    yield NvidiaSource()
    pynvml.nvmlShutdown()


def test_visible_devices_resolve_to_uuids_in_their_order(source, nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"5, 4,{nvml.uuids[9][:12]}")
    devices = source.devices()
    assert [(d["index"], d["uuid"]) for d in devices] == [(n, nvml.uuids[n]) for n in (5, 4, 9)]
    assert (devices[0]["capacity_mib"], devices[0]["reserved_mib"]) == (40960, 490)


@pytest.mark.parametrize("setting", ["12", "0,0", "GPU-", "MIG-1234"])
def test_a_setting_that_names_no_whole_gpu_is_refused(source, monkeypatch, setting):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    with pytest.raises(DeviceError, match=setting):
        source.devices()


def test_memory_includes_the_reserve_and_is_the_one_reading_that_must_work(source, nvml):
    nvml.hold(os.getpid(), 1000, gpus=[0])
    nvml.unsupport("power", "utilization", "processes")
    assert str(tuple(source.read(nvml.uuids[0]))) == "(1490.0, nan, nan)"
    assert source.processes(nvml.uuids[0]) is None
    nvml.fail_memory()
    with pytest.raises(DeviceError, match="cannot read the memory"):
        source.read(nvml.uuids[0])


@pytest.mark.parametrize(
    ("disturb", "obstacle"),
    [
        (lambda nvml: nvml.hold(os.getpid(), 1, gpus=[1]), f"runs process {os.getpid()}"),
        (lambda nvml: nvml.set([1], base_mib=1024 - 490), "holds 1,024 MiB"),
        (lambda nvml: nvml.set([1], utilization_percent=1), "1% utilised"),
        (lambda nvml: nvml.fail_memory([1]), "cannot read"),
    ],
    ids=["process", "memory", "utilization", "unreadable"],
)
def test_one_idle_poll_is_not_enough(source, nvml, disturb, obstacle):
    watch = IdleWatch(source, nvml.uuids[:2], 1024, 0)
    disturb(nvml)
    check = watch.wait(0.2, lambda: False)
    assert not check["idle"]
    assert obstacle in check["obstacle"]


def test_idleness_is_waited_for_and_then_confirmed_a_second_later(source, nvml):
    nvml.set([0], base_mib=5000)
    watch = IdleWatch(source, nvml.uuids[:2], 1024, 0)
    threading.Timer(0.3, lambda: nvml.set([0], base_mib=0)).start()
    check = watch.wait(30, lambda: False)
    assert (check["idle"], check["used_mib"]) == (True, [490, 490])
    assert check["seconds"] >= 1.3


def test_only_processes_outside_the_tree_are_foreign(source, nvml):
    watch = ForeignWatch(source, nvml.uuids[:1], ProcessTree(os.getpid()))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        nvml.hold(child.pid, 100, gpus=[0])
        nvml.hold(os.getppid(), 100, gpus=[1])
        assert list(watch.poll()) == []
        nvml.hold(os.getppid(), 100, gpus=[0])
        assert [kind for kind, _ in watch.poll()] == ["foreign"]
    nvml.unsupport("processes")
    assert [kind for kind, _ in watch.poll()] == ["unattributed"]
