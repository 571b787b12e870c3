"""What the gate is told about a trial, and how it refuses one."""

from __future__ import annotations

from dataclasses import dataclass, field

# The variables that hold the gate's orders and the hook's, as JSON.
TRIAL_ORDERS, HOOK_ORDERS = "RLVRAM_TRIAL", "RLVRAM_SCRIPT"


@dataclass(frozen=True)
class TrialOrders:
    """The gate's options for one trial. verl's settings go to the hook, in separate orders."""

    allow: list[str]
    foreseen: list[str]  # the first words of skipped commands that verl is known not to need
    copies: str  # the folder for what the script writes; it must not exist yet
    skipped_file: str
    refusal_file: str  # the hook writes its record to the same file
    python: str | None = None  # what `python` means in the script; None for the gate's own
    nodes: int = 1
    gpus: int = 1  # on all nodes together
    binds: list[str] = field(default_factory=list)  # what the script's own container must see
    defaults: dict[str, str] = field(default_factory=dict)  # verl's default variables
    slurm_variables: dict[str, str] = field(default_factory=dict)  # from the #SBATCH lines
    has_launch: bool = True  # False if only an allowed command can be the one that starts verl
    inspector: str | None = None  # in a walkthrough, the Python file that runs in place of verl
    runs_allowed: bool = True  # False in a walkthrough that must not run the allowed commands


class RefusalError(Exception):
    """The trial cannot give verl what the script would."""

    def __init__(self, cause: str, fix: str, is_sure: bool = True) -> None:
        """`is_sure` is False if the script may do better on another machine."""
        super().__init__(cause)
        self.cause, self.fix, self.is_sure = cause, fix, is_sure
