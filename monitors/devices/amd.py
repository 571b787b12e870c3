"""Read AMD GPUs from the amdgpu driver's files in sysfs."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..process_tree import read_kernel_file
from .base import MIB, UNKNOWN, Activity, Device, DeviceError, DeviceProcess, Source, sysfs_root

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
# Models by PCI device id, because product_name is often missing or names the board.
_MODELS = {
    "0x738c": "MI100",
    "0x7408": "MI250X",
    "0x740c": "MI250X/MI250",
    "0x740f": "MI210",
    "0x74a0": "MI300A",
    "0x74a1": "MI300X",
    "0x74a2": "MI308X",
    "0x74a5": "MI325X",
    "0x74a9": "MI300X HF",
    "0x74b5": "MI300X VF",  # in a virtual machine
    "0x74b9": "MI325X VF",
    "0x74bd": "MI300X HF",
    "0x75a0": "MI350X",
    "0x75a3": "MI355X",
}
# ROCm registers a process with every GPU that it can open, also those that it never uses.
_LEAST_USE_MIB = 16
_PROCESSES = "class/kfd/kfd/proc"
_POWER_FILES = ("power1_average", "power1_input")  # in microwatts
_PARTITION_FILE = "current_compute_partition"  # SPX is the whole GPU


@dataclass(frozen=True)
class Card:
    """One device of the amdgpu driver. Each die of an MI250X is one."""

    folder: Path
    address: str  # on the PCI bus
    unique_id: str  # empty if it has none
    render_minor: int | None
    kfd_id: int | None = None  # its id in the driver's list of processes

    @property
    def uuid(self) -> str:
        """An id for the card. Two dies can share a unique id, and two nodes a PCI address."""
        owner = f"GPU-{self.unique_id}" if self.unique_id else os.uname().nodename
        return f"{owner}@{self.address}"


def read_value(path: Path) -> str:
    """The text of a sysfs file. It is empty if the file is missing or cannot be read."""
    return os.fsdecode(read_kernel_file(str(path))).strip()


def read_number(path: Path) -> int | None:
    text = read_value(path)
    return int(text) if text.isdecimal() else None


def rocm_order(root: Path, cards: list[Card]) -> list[Card | None]:
    """The devices in ROCm's order, before any variable applies. None stands for a partition."""
    nodes = _numbered(root / "class/kfd/kfd/topology/nodes", "")
    if not nodes:
        return [card for card in cards if _can_open(root, card.render_minor)]
    ordered = []
    for node in nodes.values():
        # A CPU's id is 0, and the kernel hides the id of another job's GPU.
        kfd_id = read_number(node / "gpu_id")
        pairs = re.findall(r"^(\w+) (\d+)$", read_value(node / "properties"), re.MULTILINE)
        properties = {name: int(value) for name, value in pairs}
        if kfd_id and _can_open(root, properties.get("drm_render_minor")):
            bus, slot = divmod(properties.get("location_id", 0), 256)
            address = f"{properties.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}.{slot & 7}"
            minor = properties.get("drm_render_minor", -1)
            card = next((c for c in cards if c.render_minor == minor or c.address == address), None)
            ordered.append(card and replace(card, kfd_id=kfd_id))
    return ordered


def _numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """The entries named by a prefix and a number, in order. This skips sockets like card0-DP-1."""
    entries = {path.name.removeprefix(prefix): path for path in folder.glob(f"{prefix}[0-9]*")}
    return dict(sorted((int(name), path) for name, path in entries.items() if name.isdecimal()))


def _card(entry: Path) -> Card:
    folder = (entry / "device").resolve()
    address = _PCI_ADDRESS.search(f"{folder.name} {read_value(folder / 'uevent')}")
    unique_id = read_value(folder / "unique_id").lower().removeprefix("0x").lstrip("0")
    return Card(
        folder=folder,
        address=address[0] if address else entry.name,
        unique_id=unique_id and unique_id.zfill(16),
        render_minor=next(iter(_numbered(folder / "drm", "renderD")), None),
    )


def _can_open(root: Path, render_minor: int | None) -> bool:
    """Whether the job's device cgroup allows a card. sysfs also lists other jobs' cards."""
    folder = root.parent / "dev/dri"
    if render_minor is None or (root != Path("/sys") and not folder.is_dir()):
        return True
    try:
        os.close(os.open(folder / f"renderD{render_minor}", os.O_RDWR))
    except OSError:
        return False
    return True


_Numbered = list[tuple[int, Card | None]]


class AmdSource(Source):
    """The GPUs that HIP would show this process, numbered as if no variable hid any."""

    def __init__(self) -> None:
        self._root = sysfs_root()
        entries = _numbered(self._root / "class/drm", "card").values()  # other jobs' too
        cards = [_card(each) for each in entries if (each / "device/mem_info_vram_total").exists()]
        if not cards:
            raise DeviceError(f"no AMD GPU is listed in {self._root}/class/drm.")
        cards.sort(key=lambda card: card.address if ":" in card.address else "")  # by the bus
        self._reachable = rocm_order(self._root, cards)
        self._cards = {card.uuid: card for card in self._reachable if card}

    def devices(self) -> list[Device]:
        visible = self._visible()
        usable = [(index, card) for index, card in visible if not (card and _is_apu(card))]
        if visible and not usable:
            raise DeviceError(
                "the AMD GPUs here are APUs, such as the MI300A. They share the CPU's memory, "
                "which the driver does not count as theirs, so they cannot be measured."
            )
        for index, card in usable:
            if card is None or _is_partitioned(card):
                cause = f"AMD GPU {index} is a partition, and only whole GPUs can be measured."
                raise DeviceError(cause)
        return [_describe(card, index) for index, card in usable if card]

    def hidden_devices(self) -> list[Device]:
        visible, hidden = self._visible(), []
        for index, card in enumerate(self._reachable):
            if card and ((index, card) not in visible or _is_apu(card)):
                with suppress(DeviceError):
                    hidden.append(_describe(card, index))
        return hidden

    def used_mib(self, uuid: str) -> float:
        return _mib(self._card(uuid), "mem_info_vram_used")

    def activity(self, uuid: str) -> Activity:
        if (card := self._cards.get(uuid)) is None:
            return Activity()
        files = (path for name in _POWER_FILES for path in card.folder.glob(f"hwmon/*/{name}"))
        microwatts = next(filter(None, map(read_number, files)), None)  # a second die may give 0
        percent = read_number(card.folder / "gpu_busy_percent")
        return Activity(
            UNKNOWN if microwatts is None else microwatts / 1e6,
            UNKNOWN if percent is None else percent,
        )

    def processes(self, uuid: str) -> list[DeviceProcess] | None:
        if (kfd_id := self._card(uuid).kfd_id) is None:
            return None
        try:
            folders = [f for f in (self._root / _PROCESSES).iterdir() if f.name.isdecimal()]
        except (FileNotFoundError, PermissionError):
            return None
        except OSError as error:
            raise DeviceError(f"The processes of {uuid} cannot be listed ({error}).") from None
        if folders and all(map(_hides_its_memory, folders)):
            return None
        held = {int(f.name): (read_number(f / f"vram_{kfd_id}") or 0) / MIB for f in folders}
        return [DeviceProcess(pid, mib) for pid, mib in held.items() if mib >= _LEAST_USE_MIB]

    def versions(self) -> dict[str, str]:
        version = read_value(self._root / "module/amdgpu/version")  # the in-tree driver has none
        return {"driver": version} if version else {}

    def _visible(self) -> _Numbered:
        """Apply the visibility variables in ROCm's order: ROCr's, then HIP's or else CUDA's."""
        rocr, hip, cuda = (f"{layer}_VISIBLE_DEVICES" for layer in ("ROCR", "HIP", "CUDA"))
        second = hip if hip in os.environ else cuda
        # Slurm can set both to the same list, which must then be applied only once.
        is_repeated = second == cuda and os.environ.get(cuda) == os.environ.get(rocr)
        visible = list(enumerate(self._reachable))
        for variable in [rocr] if is_repeated else [rocr, second]:
            if variable in os.environ:
                visible = _selected_by(visible, variable)
        return visible

    def _card(self, uuid: str) -> Card:
        if uuid not in self._cards:
            raise DeviceError(f"{uuid} is not among the AMD GPUs that can be opened here.")
        return self._cards[uuid]


def _hides_its_memory(process: Path) -> bool:
    """Whether the driver is too old to list sizes. A process that just ended has no `pasid`."""
    try:
        names = [file.name for file in process.iterdir()]
    except OSError:
        return False
    return "pasid" in names and not any(name.startswith("vram_") for name in names)


def _selected_by(devices: _Numbered, variable: str) -> _Numbered:
    setting = os.environ[variable]
    chosen: _Numbered = []
    for name in (part.strip().lower() for part in setting.split(",")):
        if name in ("", "-1", "nodevfiles"):
            break
        matches = [each for place, each in enumerate(devices) if _is_named(name, place, each[1])]
        if len(matches) != 1 or matches[0] in chosen:
            raise DeviceError(
                f"{variable}={setting} does not name distinct GPUs among the {len(devices)} here."
            )
        chosen += matches
    return chosen


def _is_named(name: str, place: int, card: Card | None) -> bool:
    if card and card.unique_id and name.startswith("gpu-"):
        return f"gpu-{card.unique_id}".startswith(name)
    return name == str(place)


def _is_apu(card: Card) -> bool:
    """Whether the card allocates from system memory, so that its VRAM counter never moves."""
    return (
        _MODELS.get(read_value(card.folder / "device")) == "MI300A"
        or read_number(card.folder / "mem_info_vram_total") == 0
        # Only a Ryzen's graphics report the voltage of a northbridge.
        or any(read_value(label) == "vddnb" for label in card.folder.glob("hwmon/*/in1_label"))
    )


def _is_partitioned(card: Card) -> bool:
    return bool(re.fullmatch("[DTQC]PX", read_value(card.folder / _PARTITION_FILE)))


def _describe(card: Card, index: int) -> Device:
    name = read_value(card.folder / "product_name")
    model = _MODELS.get(read_value(card.folder / "device"))
    if model and not re.fullmatch(r"AMD Instinct MI\w+", name):
        name = f"Instinct {model}"
    return Device(
        uuid=card.uuid,
        name=f"AMD {name.removeprefix('AMD ') or 'GPU'}",  # `predict` reads the vendor from it
        index=index,
        capacity_mib=_mib(card, "mem_info_vram_total"),
        reserved_mib=None,
        mig=_is_partitioned(card),
    )


def _mib(card: Card, file: str) -> float:
    if (size_bytes := read_number(card.folder / file)) is None:
        raise DeviceError(f"{card.folder / file} gives no memory for {card.uuid}.")
    return size_bytes / MIB
