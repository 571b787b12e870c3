"""Give each planned run its folders, variables and command."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..launch.trainer import NodePlace, RunContext, Trainer, trainer_for
from ..monitors.devices.base import Device
from ..protocols.planning.plan import Plan
from ..protocols.probing.records import ProbeOrders
from ..protocols.vendors import Vendor
from ..results.store.records import CONFIG, EVENTS, node_folder, run_folder, work_folder
from ..slurm.site import Site, scratch_root


class RunOrders(NamedTuple):
    """Which run to do, and what a search adds to it. Every node of the run gets these."""

    claim: int
    position: int = 0
    purpose: str | None = None  # that of the search's choice
    probe_orders: ProbeOrders | None = None
    timeout_seconds: float | None = None  # if a deadline leaves less than the protocol's limit
    deadline: str | None = None  # in that case, the reason of a run that it cuts off


def campaign_trainer(plan: Plan, site: Site, simulated_in: Path | None) -> Trainer:
    if not simulated_in:
        return trainer_for(plan, site)
    from ..launch.trainers.rehearsal import RehearsalTrainer  # it loads the whole estimator

    return RehearsalTrainer(plan, site, simulated_in)


def gpu_variables(vendor: Vendor, gpus: Sequence[Device]) -> dict[str, str]:
    return {
        # Numbers, not UUIDs: older vLLM fails on those.
        vendor.visibility_variable: ",".join(str(gpu["index"]) for gpu in gpus),
        **vendor.variables,
        "RLVRAM_GPU_UUIDS": ",".join(gpu["uuid"] for gpu in gpus),
    }


def run_context(
    plan: Plan,
    orders: RunOrders,
    folder: Path,
    scratch: Path,
    gpus: Sequence[Device],
    versions: Mapping[str, str],
    node: NodePlace,
) -> RunContext:
    claim, position = plan.claims[orders.claim], orders.position
    evidence = folder / node_folder(run_folder(claim.index, position), node.rank)
    variables = gpu_variables(plan.protocol.vendor, gpus)
    if node.count > 1:  # Slurm's variables are set as if one srun had started all the nodes
        for name in ("RLVRAM_NODE_RANK", "SLURM_NODEID", "SLURM_PROCID"):
            variables[name] = str(node.rank)
        for name in ("RLVRAM_NODES", "SLURM_NNODES", "SLURM_NTASKS"):
            variables[name] = str(node.count)
        variables["RLVRAM_HEAD_ADDRESS"] = node.head_address
    return RunContext(
        configuration=plan.configurations[claim.runs[position].configuration_id],
        seed=claim.seed,
        evidence=evidence,
        work=folder / work_folder(claim.index, position),
        scratch=scratch,
        variables={
            **variables,
            "RLVRAM_CONFIG": f"{evidence}/{CONFIG}",
            "RLVRAM_SEED": str(claim.seed),
            "RLVRAM_EVENTS": f"{evidence}/{EVENTS}",
            "PYTHONUNBUFFERED": "1",  # or a killed trainer's last words are lost
        },
        versions=versions,
        node=node,
        purpose=orders.purpose or "measure",
        probe_orders=orders.probe_orders,
    )


def planned_claims(
    plan: Plan, site: Site, folder: Path, rehearse: bool
) -> Iterator[dict[str, Any]]:
    """The claims with their commands. Only the scratch folder and the GPUs are placeholders."""
    scratch = scratch_root(site) / "rv-XXXXXXXX"
    trainer = campaign_trainer(plan, site, scratch if rehearse else None)
    gpus = [
        Device(uuid=f"GPU-{n}", name="", index=n, capacity_mib=0, reserved_mib=None, mig=False)
        for n in range(plan.protocol.gpus_per_node)
    ]
    on_host = plan.protocol.device == "host" and not rehearse
    head = NodePlace(count=plan.protocol.allocation_nodes)
    for claim in plan.claims:
        runs = []
        for position, run in enumerate(claim.runs):
            own = [] if on_host else [gpus[n] for n in run.ordinals if n < len(gpus)]
            orders = RunOrders(claim.index, position)
            context = run_context(plan, orders, folder, scratch, own, {}, head)
            runs.append(vars(run) | {"command": trainer.invocation(context).argv})
        yield vars(claim) | {"runs": runs}
