"""A stand-in for the amdgpu driver's files, laid out as the kernel's documentation describes.

FakeAmd writes them. A test trainer calls `hold`, which finds its GPUs as ROCm would.
"""

import json
import os
from contextlib import contextmanager
from pathlib import Path

MIB = 2**20
CAPACITY_MIB = 65520
IDLE_MIB = 11
# By ROCm's number: the card's number and its bus. The three orders differ, as on real nodes.
PLACES = ((10, 0xD1), (2, 0xC1), (0, 0xD6), (1, 0xC6))
VARIABLES = [f"{layer}_VISIBLE_DEVICES" for layer in ("ROCR", "HIP", "CUDA")]


def write(path, value):
    """In place and in one write, so that a reader never finds the file empty."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, f"{value}\n".ljust(200).encode())
    os.close(descriptor)


class FakeAmd:
    """Two MI250X, so four devices. Both dies of the first give one unique id."""

    def __init__(self, folder):
        self.root, self.render_nodes = Path(folder, "sys"), Path(folder, "dev/dri")
        self.kfd = self.root / "class/kfd/kfd"
        self.variables = {"RLVRAM_SYSFS_ROOT": str(self.root)}

    def create(self):
        (self.kfd / "proc").mkdir(parents=True)
        (self.root / "class/drm/card2-DP-1").mkdir(parents=True)
        write(self.root / "class/drm/card3/device/vendor", "0x1a03")  # the board's own display
        for node in range(8):  # CPUs come first, so the GPUs are nodes 8 to 11
            write(self.kfd / f"topology/nodes/{node}/gpu_id", 0)
        for n, (card, bus) in enumerate(PLACES):
            self._write_card(n)
            (self.root / f"class/drm/card{card}").mkdir()
            (self.root / f"class/drm/card{card}/device").symlink_to(self.device(n))
            properties = f"location_id {bus << 8}\ndomain 0\ndrm_render_minor {128 + card}"
            write(self.kfd / f"topology/nodes/{8 + n}/properties", properties)
            write(self.kfd / f"topology/nodes/{8 + n}/gpu_id", 5000 + n)
            write(self.render_node(n), "")
        return self

    def _write_card(self, n):
        files = {
            "vendor": "0x1002",
            "device": "0x7408",
            "product_name": "AMD INSTINCT MI200 (MCM) OAM",
            "unique_id": self.unique_id(n),
            "mem_info_vram_total": CAPACITY_MIB * MIB,
            "mem_info_vram_used": IDLE_MIB * MIB,
            "gpu_busy_percent": 0,
            "hwmon/hwmon4/power1_average": 91_000_000,
            f"drm/{self.render_node(n).name}/dev": "226:128",
        }
        for name, value in files.items():
            write(self.device(n) / name, value)

    def address(self, n):
        return f"0000:{PLACES[n][1]:02x}:00.0"

    def unique_id(self, n):
        return f"{max(n, 1):x}a5c0ffee0123456"

    def uuid(self, n):
        return f"GPU-{self.unique_id(n)}@{self.address(n)}"

    def device(self, n):
        return self.root / "devices/pci0000:c0" / self.address(n)

    def render_node(self, n):
        return self.render_nodes / f"renderD{128 + PLACES[n][0]}"

    def use(self, n, pid, mib):
        write(self.kfd / f"proc/{pid}/vram_{5000 + n}", mib * MIB)
        write(self.device(n) / "mem_info_vram_used", (IDLE_MIB + mib) * MIB)

    def shown_by_rocm(self):
        """Written apart from rlvram's own reading of the variables, to check it."""
        shown = [n for n in range(len(PLACES)) if self.render_node(n).exists()]
        rocr, hip, cuda = map(os.environ.get, VARIABLES)
        for setting in (rocr, cuda if hip is None else hip):
            if setting is not None:
                shown = [shown[int(place)] for place in setting.split(",")]
        return shown


@contextmanager
def hold(mib):
    """Hold memory on each GPU that ROCm shows, and note which those were in shown.jsonl."""
    tree = FakeAmd(Path(os.environ["RLVRAM_SYSFS_ROOT"]).parent)
    shown = tree.shown_by_rocm()
    with (tree.root.parent / "shown.jsonl").open("a") as file:
        print(json.dumps([shown, [name for name in VARIABLES if name in os.environ]]), file=file)
    for n in shown:
        tree.use(n, os.getpid(), mib)
    try:
        yield
    finally:
        for n in shown:
            tree.use(n, os.getpid(), 0)
