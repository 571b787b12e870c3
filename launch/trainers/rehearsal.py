"""The stand-in trainer of a rehearsal: it replays a configuration's published measurement."""

from pathlib import Path

from ...estimate.calibration.measurements import published_measurement
from ...protocols.configuration import complete
from ...protocols.planning.plan import Plan
from ...protocols.vocabulary import Label
from ...slurm.site import Site
from ..environment import PAYLOAD, probe_packages, trainer_python, wrap
from ..trainer import Invocation, RunContext, Trainer


class RehearsalTrainer(Trainer):
    """Holds memory on simulated GPUs, and trains nothing."""

    def __init__(self, plan: Plan, site: Site, simulated_gpus: Path) -> None:
        super().__init__(plan, site)
        self._simulated_gpus = simulated_gpus

    def invocation(self, run: RunContext) -> Invocation:
        protocol = self.plan.protocol
        is_published = self.framework.is_modelled and not protocol.script
        published = published_measurement(complete(run.configuration)) if is_published else None
        if published and published.state == Label.MEMORY_FAILURE:
            script = ["fail", protocol.device_capacity_mib]
        elif published and published.peak_mib:
            script = ["replay", published.peak_mib]
        else:
            script = ["placeholder", protocol.memory_margin_limit_mib // 2]
        steps = run.configuration.total_training_steps
        arguments = [PAYLOAD / "rlvram_rehearsal.py", self._simulated_gpus, *script, steps]
        return wrap(
            self.site,
            [trainer_python(self.site), *map(str, arguments)],
            cwd=run.scratch,
            variables=run.variables,
            binds=[run.evidence, self._simulated_gpus],
        )

    def probe(self) -> dict[str, str]:
        elsewhere = self.site.python or self.site.container or self.site.wrapper
        return probe_packages(self.site, []) if elsewhere else {}
