"""Choose the trainer that a protocol names."""

from ..protocols.plan import Plan
from ..slurm.site import Site
from .command import CommandTrainer
from .trainer import Trainer
from .trl import TrlTrainer
from .verl import VerlTrainer

NAMED_TRAINERS: dict[str, type[Trainer]] = {"verl": VerlTrainer, "trl": TrlTrainer}


def trainer_for(plan: Plan, site: Site) -> Trainer:
    named = plan.protocol.trainer
    if isinstance(named, str):
        return NAMED_TRAINERS[named](plan, site)
    return CommandTrainer(plan, site, named.command)
