"""Simulated GPUs for rehearsals: a folder of PID.json files, each mapping UUIDs to MiB held."""

import json
from dataclasses import dataclass
from pathlib import Path

from ..process_tree import is_running
from .base import Device, DeviceProcess, Source, SourceSpec, virtual_device


@dataclass
class SimulatedSource(Source):
    """Devices whose memory is whatever the living processes say that they hold."""

    folder: Path
    count: int
    capacity_mib: float

    @classmethod
    def open(cls, spec: SourceSpec, root_pid: int | None) -> Source:
        return cls(Path(spec["folder"]), spec["count"], spec["capacity_mib"])

    def devices(self) -> list[Device]:
        prefix, mib = f"SIMULATED-{self.folder.name}", self.capacity_mib
        return [virtual_device(f"{prefix}-{n}", "simulated GPU", n, mib) for n in range(self.count)]

    def used_mib(self, uuid: str) -> float:
        return sum(self._holders(uuid).values())

    def processes(self, uuid: str) -> list[DeviceProcess]:
        return [DeviceProcess(pid, mib) for pid, mib in self._holders(uuid).items()]

    def _holders(self, uuid: str) -> dict[int, float]:
        held = {int(f.stem): json.loads(f.read_text()) for f in self.folder.glob("*.json")}
        return {pid: mib[uuid] for pid, mib in held.items() if uuid in mib and is_running(pid)}
