"""The real pynvml, on the stand-in library."""

import os
import shutil
import subprocess
import threading

import pynvml
import pytest

from rlvram.monitors import process_tree
from rlvram.monitors.devices.base import DeviceError
from rlvram.monitors.devices.nvidia import NvidiaSource
from rlvram.monitors.idle import IdleWatch
from rlvram.monitors.process_tree import ProcessTree
from rlvram.monitors.sampling.foreign_processes import ForeignWatch

pytestmark = pytest.mark.nvml
BUSY = {"base_mib": 300, "utilization_percent": 1}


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


def test_hidden_gpus_are_listed_and_a_broken_one_does_no_harm(source, nvml, monkeypatch):
    nvml.set_gpu_count(4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert source.hidden_devices() == []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    nvml.fail_memory([2])
    nvml.set([3], mig=1)
    hidden = [(d["index"], d["uuid"], d["mig"]) for d in source.hidden_devices()]
    assert hidden == [(0, nvml.uuids[0], False), (3, nvml.uuids[3], True)]
    assert [d["uuid"] for d in source.devices()] == [nvml.uuids[1]]
    nvml.hold(os.getpid(), 1000, gpus=[0])
    assert source.used_mib(nvml.uuids[0]) == 1490
    assert [process.pid for process in source.processes(nvml.uuids[0])] == [os.getpid()]


@pytest.mark.parametrize("setting", ["12", "0,0", "GPU-", "MIG-1234"])
def test_a_setting_that_names_no_whole_gpu_is_refused(source, monkeypatch, setting):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    with pytest.raises(DeviceError, match=setting):
        source.devices()


def test_memory_includes_the_reserve_and_is_the_one_reading_that_must_work(source, nvml):
    nvml.hold(os.getpid(), 1000, gpus=[0])
    nvml.unsupport("power", "utilization", "processes")
    assert source.used_mib(nvml.uuids[0]) == 1490
    assert str(tuple(source.activity(nvml.uuids[0]))) == "(nan, nan)"
    assert source.processes(nvml.uuids[0]) is None
    nvml.fail_memory()
    with pytest.raises(DeviceError, match="cannot read the memory"):
        source.used_mib(nvml.uuids[0])


@pytest.mark.parametrize(
    ("disturb", "obstacle"),
    [
        (lambda nvml: nvml.hold(os.getpid(), 1, gpus=[1]), f"runs process {os.getpid()}"),
        (lambda nvml: nvml.set([1], base_mib=1024 - 490), "holds 1,024 MiB"),
        (lambda nvml: nvml.set([1], processes_error=3, **BUSY), "1% utilised"),
        (lambda nvml: nvml.fail_memory([1]), "cannot read"),
        (lambda nvml: nvml.set([1], processes_error=pynvml.NVML_ERROR_TIMEOUT), "cannot list"),
        (lambda nvml: nvml.hold(os.getpid(), 20000, [1], "graphics"), "holds 20,490 MiB"),
    ],
    ids=["process", "memory", "utilization", "unreadable", "unlisted", "graphics"],
)
def test_one_idle_poll_is_not_enough(source, nvml, disturb, obstacle):
    watch = IdleWatch(source, source.devices()[:2], 1024, 0)
    disturb(nvml)
    check = watch.wait(0.2, lambda: False)
    assert not check["idle"]
    assert obstacle in check["obstacle"]


def test_idleness_is_waited_for_and_then_confirmed_a_second_later(source, nvml):
    nvml.set([0], base_mib=5000)
    watch = IdleWatch(source, source.devices()[:2], 1024, 0)
    threading.Timer(0.3, lambda: nvml.set([0], base_mib=0)).start()
    check = watch.wait(30, lambda: False)
    assert (check["idle"], check["used_mib"]) == (True, [490, 490])
    assert check["seconds"] >= 1.3


@pytest.mark.parametrize(("node_mib", "used_mib"), [(40470, 790), (480_000, 20790)])
def test_the_page_cache_in_a_gpu_that_is_a_numa_node_is_not_its_use(
    source, nvml, tmp_path, monkeypatch, node_mib, used_mib
):
    sizes_mib = {"MemTotal": node_mib, "Active(file)": 5000, "Inactive(file)": 15000}
    sizes_mib |= {"Active(anon)": 300, "FilePages": 20300, "Shmem": 300}
    meminfo = tmp_path / "devices/system/node/node4/meminfo"
    meminfo.parent.mkdir(parents=True)
    meminfo.write_text("".join(f"Node 4 {k}:   {mib * 1024} kB\n" for k, mib in sizes_mib.items()))
    monkeypatch.setenv("RLVRAM_SYSFS_ROOT", str(tmp_path))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetNumaNodeId", lambda _: 4)
    nvml.set([0], base_mib=20300)
    assert source.used_mib(nvml.uuids[0]) == used_mib
    assert is_idle(source) == (used_mib < 1024)


@pytest.fixture
def mps_server(tmp_path):
    program = shutil.copy(shutil.which("cat"), tmp_path / "nvidia-cuda-mps-server")
    with subprocess.Popen([program], stdin=subprocess.PIPE) as server:
        yield server.pid


def is_idle(source):
    return IdleWatch(source, source.devices()[:1], 1024, 0).wait(0, bool, confirm=False)["idle"]


@pytest.mark.parametrize(
    ("gpu", "idle"),
    [
        ({"utilization_percent": 100}, True),
        ({"utilization_percent": 100, "processes_error": 3}, True),
        ({"reserved_mib": 1500}, True),
        ({"reserved_mib": 1500, "base_mib": 600}, False),
    ],
)
def test_stale_utilization_and_a_large_reserve_are_no_use(source, nvml, gpu, idle):
    nvml.set(**gpu)
    assert is_idle(source) == idle


def test_a_display_and_an_mps_server_leave_a_gpu_idle_but_a_client_does_not(
    source, nvml, mps_server
):
    nvml.set(utilization_percent=3)
    nvml.hold(os.getppid(), 700, [0], "graphics")
    nvml.hold(mps_server, 30, [0])
    assert is_idle(source)
    nvml.hold(os.getpid(), 1, [0], "mps_client")
    assert not is_idle(source)


def kinds(watch, nvml):
    return [kind for kind, _ in watch.findings(nvml.uuids[0])]


def test_only_processes_outside_the_tree_are_foreign(source, nvml):
    watch = ForeignWatch(source, ProcessTree(os.getpid()), 1024)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        nvml.hold(child.pid, 100, gpus=[0])
        nvml.hold(os.getppid(), 100, gpus=[1])
        assert kinds(watch, nvml) == []
        nvml.hold(os.getppid(), 100, gpus=[0])
        assert kinds(watch, nvml) == ["foreign"]
    nvml.unsupport("processes")
    assert kinds(watch, nvml) == ["unattributed"]


@pytest.mark.parametrize(
    ("role", "mib", "kind"),
    [
        ("graphics", 700, "resident"),
        ("graphics", 20000, "foreign"),
        ("server", 30, "resident"),
        ("server", 20000, "unattributed"),  # it may hold the run's own memory
    ],
)
def test_a_display_or_a_server_may_hold_only_a_little(source, nvml, mps_server, role, mib, kind):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as root:
        if role == "server":
            nvml.hold(mps_server, mib, [0])
        else:
            nvml.hold(os.getpid(), mib, [0], role)
        assert kinds(ForeignWatch(source, ProcessTree(root.pid), 1024), nvml) == [kind]


@pytest.mark.parametrize("hidden", ["its parent", "both parents", "itself"])
def test_the_trainer_is_ours_although_hidepid_hides_a_process(monkeypatch, hidden):
    """The kernel then refuses everything under /proc/PID. Tests may not mount such a /proc."""
    script = "sh -c 'echo $$; setsid sh -c \"echo \\$\\$; cat\"; :'; :"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(["sh", "-c", script], **pipes) as runtime:
        starter, trainer = (int(runtime.stdout.readline()) for _ in range(2))
        trainer = starter if hidden == "itself" else trainer
        refused = {1, os.getppid(), starter, *[runtime.pid] * (hidden == "both parents")}
        read = process_tree.read_kernel_file
        monkeypatch.setattr(
            process_tree,
            "read_kernel_file",
            lambda path: b"" if int(path.split("/")[2]) in refused else read(path),
        )
        tree = ProcessTree(os.getpid())
        assert (tree.contains(trainer), tree.contains(os.getppid())) == (True, False)
