"""Why a launch cannot be told `fits`, however little memory it needs."""

from typing import NamedTuple

from ..frameworks.verl.batch_rules import verl_problems
from .memory.case import Case


class Objection(NamedTuple):
    """A setting that verl would refuse, or that the prediction could not take into account."""

    sentences: str  # the cause and the fix
    is_refusal: bool  # verl surely refuses it, so the verdict is `no`; otherwise at best `measure`


def objections(case: Case) -> list[Objection]:
    return [
        Objection(f"verl will reject this: {problem.cause} Fix: {problem.fix}", is_refusal=False)
        for problem in verl_problems(case.row)
    ]
