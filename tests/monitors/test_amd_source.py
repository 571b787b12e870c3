"""AMD GPUs, read from a stand-in sysfs tree."""

import math
import os
import shutil

import pytest
from support.fake_amd import CAPACITY_MIB, IDLE_MIB, VARIABLES, FakeAmd, write

from rlvram.estimate.gpus import find_gpu
from rlvram.monitors.devices.amd import AmdSource
from rlvram.monitors.devices.base import DeviceError, find_vendor
from rlvram.monitors.idle import IdleWatch
from rlvram.monitors.process_tree import ProcessTree
from rlvram.monitors.sampling.foreign_processes import ForeignWatch


@pytest.fixture
def amd(tmp_path, monkeypatch):
    tree = FakeAmd(tmp_path).create()
    monkeypatch.setenv("RLVRAM_SYSFS_ROOT", str(tree.root))
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return tree


def listed():
    return [(device["index"], device["uuid"]) for device in AmdSource().devices()]


def test_devices_come_in_rocms_order_and_two_dies_stay_distinct(amd):
    assert listed() == [(n, amd.uuid(n)) for n in range(4)]
    assert amd.unique_id(0) == amd.unique_id(1)
    amd.use(1, 77, 3000)
    source = AmdSource()
    assert [source.used_mib(amd.uuid(n)) - IDLE_MIB for n in range(4)] == [0, 3000, 0, 0]
    described = {(device["name"], device["capacity_mib"]) for device in source.devices()}
    assert described == {("AMD Instinct MI250X", CAPACITY_MIB)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"ROCR": "3,1"}, [3, 1]),
        ({"ROCR": "GPU-3A5C0FFEE0123456,0"}, [3, 0]),
        ({"ROCR": "2,3", "HIP": "1"}, [3]),
        ({"ROCR": "2,3", "CUDA": "1"}, [3]),
        ({"HIP": "2", "CUDA": "1"}, [2]),
        ({"ROCR": "2,3", "CUDA": "2,3"}, [2, 3]),  # as Slurm sets them
        ({"HIP": "1,-1,2"}, [1]),
        ({"ROCR": ""}, []),
        ({"ROCR": "4"}, None),
        ({"HIP": "1,1"}, None),
        ({"ROCR": "2,3", "HIP": "2,3"}, None),
        ({"ROCR": "GPU-1a5c0ffee0123456"}, None),  # both dies have it
    ],
)
def test_the_variables_choose_among_the_devices(amd, monkeypatch, settings, expected):
    for layer, value in settings.items():
        monkeypatch.setenv(f"{layer}_VISIBLE_DEVICES", value)
    if expected is None:
        with pytest.raises(DeviceError, match="does not name distinct GPUs"):
            listed()
    else:
        assert listed() == [(n, amd.uuid(n)) for n in expected]


def test_hidden_gpus_are_listed_and_a_broken_one_does_no_harm(amd, monkeypatch):
    assert AmdSource().hidden_devices() == []
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1,2")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    write(amd.device(2) / "mem_info_vram_total", "")
    write(amd.device(3) / "current_compute_partition", "CPX")
    hidden = [(d["index"], d["uuid"], d["mig"]) for d in AmdSource().hidden_devices()]
    assert hidden == [(0, amd.uuid(0), False), (3, amd.uuid(3), True)]
    amd.use(0, 77, 3000)
    assert AmdSource().used_mib(amd.uuid(0)) == IDLE_MIB + 3000
    assert [process.pid for process in AmdSource().processes(amd.uuid(0))] == [77]


def test_another_jobs_devices_are_not_numbered(amd, monkeypatch):
    amd.render_node(0).unlink()
    (amd.kfd / "topology/nodes/10/gpu_id").unlink()
    assert listed() == [(0, amd.uuid(1)), (1, amd.uuid(3))]
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    assert listed() == [(1, amd.uuid(3))]


def test_a_tree_with_only_its_cards_is_read_in_the_order_of_the_bus(amd):
    shutil.rmtree(amd.root / "class/kfd")
    shutil.rmtree(amd.render_nodes)
    (amd.device(2) / "unique_id").unlink()
    unnamed = f"{os.uname().nodename}@{amd.address(2)}"
    assert listed() == list(enumerate([amd.uuid(1), amd.uuid(3), amd.uuid(0), unnamed]))
    assert AmdSource().processes(unnamed) is None


def test_power_and_utilisation_are_optional_but_memory_is_not(amd):
    source, folder = AmdSource(), amd.device(0)
    write(folder / "gpu_busy_percent", 63)
    assert source.activity(amd.uuid(0)) == (91, 63)
    (folder / "hwmon/hwmon4/power1_average").rename(folder / "hwmon/hwmon4/power1_input")
    assert source.activity(amd.uuid(0)) == (91, 63)
    shutil.rmtree(folder)
    assert all(map(math.isnan, source.activity(amd.uuid(0))))
    with pytest.raises(DeviceError, match="mem_info_vram_used gives no memory"):
        source.used_mib(amd.uuid(0))


def test_a_partition_is_refused_only_if_it_is_ours(amd, monkeypatch):
    write(amd.device(0) / "current_compute_partition", "CPX")
    write(amd.device(1) / "current_compute_partition", "SPX")
    with pytest.raises(DeviceError, match="GPU 0 is a partition"):
        listed()
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    assert listed() == [(1, amd.uuid(1))]


def test_a_process_counts_only_on_the_gpus_that_it_uses(amd):
    amd.use(0, os.getppid(), 2)
    amd.use(1, os.getppid(), 300)
    source = AmdSource()
    watch = ForeignWatch(source, ProcessTree(os.getpid()), 1024)
    assert [[kind for kind, _ in watch.findings(amd.uuid(n))] for n in (0, 1)] == [[], ["foreign"]]
    obstacles = [
        IdleWatch(source, [device], 1024, 5).wait(0, bool, confirm=False)["obstacle"]
        for device in source.devices()[:2]
    ]
    assert obstacles == ["", f"{amd.uuid(1)} runs process {os.getppid()}."]


def test_a_driver_that_gives_no_sizes_keeps_no_list(amd):
    source = AmdSource()
    assert source.processes(amd.uuid(0)) == []
    write(amd.kfd / "proc/7/pasid", 32768)
    assert source.processes(amd.uuid(0)) is None
    amd.use(1, 7, 300)
    assert source.processes(amd.uuid(0)) == []


def test_the_vendor_is_found(amd, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # hides any NVIDIA GPU
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    assert find_vendor() == "amd"
    shutil.rmtree(amd.root)
    assert find_vendor() == "nvidia"


@pytest.mark.parametrize(
    ("file", "value"),
    [("device", "0x74a0"), ("mem_info_vram_total", 0), ("hwmon/hwmon4/in1_label", "vddnb")],
)
def test_an_apu_is_never_measured(amd, monkeypatch, file, value):
    write(amd.device(1) / file, value)
    assert listed() == [(n, amd.uuid(n)) for n in (0, 2, 3)]
    assert [device["uuid"] for device in AmdSource().hidden_devices()] == [amd.uuid(1)]
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    with pytest.raises(DeviceError, match="APUs"):
        listed()


@pytest.mark.parametrize(
    ("pci_id", "model"), [("0x74b5", "MI300X VF"), ("0x74a2", "MI308X"), ("0x75a0", "MI350X")]
)
def test_a_card_is_named_as_the_table_of_gpus_has_it(amd, pci_id, model):
    write(amd.device(0) / "device", pci_id)
    assert find_gpu(AmdSource().devices()[0]["name"]).name == model
