"""Print which of a script's commands a trial skips, and what its job asks Slurm for."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .output import hidden, say, show_or_hint

if TYPE_CHECKING:
    from ..protocols.planning.plan import Plan
    from ..slurm.site import Site

_SKIPPED_SHOWN = 20
_LONGEST_COMMAND = 160


@dataclass(frozen=True)
class ScriptOutlook:
    """What reading a protocol's script tells about its trials. Empty if it has no script."""

    skipped: list[str]
    slurm: dict[str, Any]
    slurm_line: str

    def as_json(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "slurm": self.slurm}

    def show(self, stderr: bool = False) -> None:
        if self.slurm_line:
            say(self.slurm_line, stderr=stderr)
        print_skipped(
            "A trial skips these commands, unless --allow names them:", self.skipped, stderr
        )


def script_outlook(plan: "Plan", site: "Site") -> ScriptOutlook:
    from ..launch.trainer import trainer_for
    from ..slurm.request import slurm_choices, slurm_line

    skipped = trainer_for(plan, site).skipped_commands()
    line = slurm_line(plan, site) if plan.protocol.script else ""
    return ScriptOutlook(skipped, slurm_choices(plan, site), line)


def print_skipped(heading: str, commands: list[str], stderr: bool = False) -> None:
    if not commands:
        return
    is_long = len(commands) > _SKIPPED_SHOWN and not show_or_hint("more skipped commands")
    say(heading, stderr=stderr)
    for command in commands[:_SKIPPED_SHOWN] if is_long else commands:
        say(f"  {' '.join(hidden(command).split())[:_LONGEST_COMMAND]}", stderr=stderr)
    if is_long:
        say(f"  ... and {len(commands) - _SKIPPED_SHOWN:,} more.", stderr=stderr)
