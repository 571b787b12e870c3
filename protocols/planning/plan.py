"""The plan: a protocol with its configurations and claims. A pure function of the protocol."""

from dataclasses import dataclass
from pathlib import Path

from ..configuration import Configuration
from ..schema import Protocol
from .claims import Claim

DEFAULT_INTERVAL_MS = 100


@dataclass(frozen=True)
class Plan:
    """A checked protocol, expanded."""

    name: str
    path: Path  # absolute; the protocol's relative paths start at its folder
    content: bytes
    protocol_sha256: str
    protocol: Protocol
    configurations: dict[str, Configuration]
    claims: list[Claim]
    warnings: list[str]

    @property
    def run_count(self) -> int:
        return sum(len(claim.runs) for claim in self.claims)

    @property
    def pair_count(self) -> int:
        return len(self.claims) if self.protocol.runs_per_claim == 2 else 0

    @property
    def max_reserved_gpu_hours(self) -> float:
        minutes = self.protocol.resource_cap.wall_minutes_per_allocation
        return len(self.claims) * self.protocol.allocation_gpus * minutes / 60
