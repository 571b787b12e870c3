"""Find AMD GPUs in sysfs, in the order in which ROCm numbers them."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..process_tree import read_kernel_file

ROOT_VARIABLE = "RLVRAM_SYSFS_ROOT"
_REAL_ROOT = Path("/sys")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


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


def sysfs_root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or _REAL_ROOT).absolute()


def read_value(path: Path) -> str:
    """The text of a sysfs file. It is empty if the file is missing or cannot be read."""
    return os.fsdecode(read_kernel_file(str(path))).strip()


def read_number(path: Path) -> int | None:
    text = read_value(path)
    return int(text) if text.isdecimal() else None


def all_cards(root: Path) -> list[Card]:
    """Every card on the machine, whichever job has it, in the order of the bus."""
    entries = _numbered(root / "class/drm", "card").values()
    cards = [_card(entry) for entry in entries if (entry / "device/mem_info_vram_total").exists()]
    return sorted(cards, key=lambda card: card.address if ":" in card.address else "")


def rocm_order(root: Path, cards: list[Card]) -> list[Card | None]:
    """The devices in ROCm's order, before any variable applies. None stands for a partition."""
    nodes = _numbered(root / "class/kfd/kfd/topology/nodes", "")
    if not nodes:
        return [card for card in cards if _can_open(root, card.render_minor)]
    ordered = []
    for node in nodes.values():
        # A CPU's id is 0, and the kernel hides the id of another job's GPU.
        kfd_id, properties = read_number(node / "gpu_id"), _properties(node)
        if kfd_id and _can_open(root, properties.get("drm_render_minor")):
            card = _card_of_node(properties, cards)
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


def _properties(node: Path) -> dict[str, int]:
    pairs = re.findall(r"^(\w+) (\d+)$", read_value(node / "properties"), re.MULTILINE)
    return {name: int(value) for name, value in pairs}


def _card_of_node(properties: dict[str, int], cards: list[Card]) -> Card | None:
    bus, slot = divmod(properties.get("location_id", 0), 256)
    address = f"{properties.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}.{slot & 7}"
    minor = properties.get("drm_render_minor", -1)
    return next((c for c in cards if c.render_minor == minor or c.address == address), None)


def _can_open(root: Path, render_minor: int | None) -> bool:
    """Whether the job's device cgroup allows a card. sysfs also lists other jobs' cards."""
    folder = root.parent / "dev/dri"
    if render_minor is None or (root != _REAL_ROOT and not folder.is_dir()):
        return True
    try:
        os.close(os.open(folder / f"renderD{render_minor}", os.O_RDWR))
    except OSError:
        return False
    return True
