"""Simulated GPUs for rehearsals: a folder of PID.json files, each mapping UUIDs to MiB held."""

import json
from pathlib import Path

from ..process_tree import is_running
from .base import Device, Reading, Source, SourceSpec


class SimulatedSource(Source):
    def __init__(self, folder: str, count: int, capacity_mib: float) -> None:
        self._folder = Path(folder)
        self._count = count
        self._capacity_mib = capacity_mib

    @classmethod
    def open(cls, spec: SourceSpec, root_pid: int | None) -> Source:
        return cls(spec["folder"], spec["count"], spec["capacity_mib"])

    def devices(self) -> list[Device]:
        return [
            Device(
                uuid=f"SIMULATED-{self._folder.name}-{index}",
                name="simulated GPU",
                index=index,
                capacity_mib=self._capacity_mib,
                reserved_mib=None,
                mig=False,
            )
            for index in range(self._count)
        ]

    def read(self, uuid: str) -> Reading:
        return Reading(sum(self._holders(uuid).values()))

    def processes(self, uuid: str) -> list[int]:
        return list(self._holders(uuid))

    def _holders(self, uuid: str) -> dict[int, float]:
        held = {int(f.stem): json.loads(f.read_text()) for f in self._folder.glob("*.json")}
        return {pid: mib[uuid] for pid, mib in held.items() if uuid in mib and is_running(pid)}
