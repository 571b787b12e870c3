"""GRPO with LoRA through trl and peft, on GPUs or, for the host device, on the CPU."""

from dataclasses import replace
from functools import cached_property

from ...protocols.errors import Problem
from ...protocols.workloads import WORKLOADS
from ..data.workload_files import WorkloadFiles, plan_workloads
from ..environment import PAYLOAD, ask_payload, trainer_python, wrap
from ..trainer import Invocation, RunContext
from .framework import FrameworkTrainer

GENERATED = "generated"  # the workload whose prompts the trainer makes up

# The order is that of trl_grpo.py, as one import can load a library that a later one needs.
_TRY_IMPORTS = """
import torch, datasets, peft, rlvram_evidence
from trl import GRPOTrainer
rlvram_evidence.answer(True)
"""
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    # By default idle threads spin for milliseconds, at the cost of those with work to do.
    "GOMP_SPINCOUNT": "10000",
    # Return freed tensors to the system. Left in glibc's heap, they move a peak by a quarter.
    "MALLOC_MMAP_THRESHOLD_": "131072",
}


class TrlTrainer(FrameworkTrainer):
    """Runs payload/trl_grpo.py, under torchrun if there are several ranks."""

    missing_data_fix = f"run `rlvram prepare PROTOCOL`, or set workload_id to {GENERATED}."

    @cached_property
    def workloads(self) -> dict[str, WorkloadFiles]:
        """It never validates, so it needs no test file."""
        workloads = plan_workloads(self.plan, self.site)
        return {name: replace(files, test=files.train) for name, files in workloads.items()}

    def invocation(self, run: RunContext) -> Invocation:
        row = run.configuration
        model = self.models[str(row.model_id)]
        on_cpu = self.plan.protocol.device == "host"
        variables = {**run.variables, **_OFFLINE, "TMPDIR": str(run.scratch)}
        variables |= _ON_CPU if on_cpu else {}
        argv = [trainer_python(self.site)]
        if row.gpu_count > 1:
            argv += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            argv += [f"--nproc-per-node={row.gpu_count}", "--max-restarts=0"]
            variables["GLOO_SOCKET_IFNAME"] = "lo"
        # trl creates its output folder even if it saves nothing.
        work = run.work if row.save_freq > 0 else run.scratch
        argv += [str(PAYLOAD / "trl_grpo.py"), f"--device={'cpu' if on_cpu else 'cuda'}"]
        argv += [f"--model={model.folder}", f"--work={work}"]
        if files := self.workloads.get(row.workload_id):
            for option, file in (("prompts", files.train), ("reward", files.own_reward)):
                if file:
                    argv.append(f"--{option}={file.path}")
        return wrap(
            self.site,
            argv,
            cwd=run.scratch,
            variables=variables,
            binds=[run.evidence, run.scratch, *run.checkpoint_binds(), *self.input_binds],
            unset=self.framework.unset_variables,
        )

    def plan_problems(self) -> list[Problem]:
        """Refuse data and features that a run would lack, though its result would name them."""
        problems, known = [], [GENERATED, *WORKLOADS, *self.plan.protocol.workloads]
        use_verl = 'leave it out, or use trainer "verl".'
        for row in self.plan.complete_rows:
            if row.workload_id not in known:
                fix = f"use one of {', '.join(known)}, or list it under workloads."
                problems.append(Problem(f"workload_id {row.workload_id}", "is no workload.", fix))
            is_asked_for = {
                "parameter_offload": row.parameter_offload,
                "optimizer_offload": row.optimizer_offload,
                "rollout_tp_size": row.rollout_tp_size > 1,
                "val_before_train": row.val_before_train,
                "test_freq": row.test_freq > 0,
            }
            for column in filter(is_asked_for.get, is_asked_for):
                cause = "asks for what the trl trainer cannot do."
                problems.append(Problem(column, cause, use_verl))
        if self.plan.protocol.allocation_nodes > 1:
            cause = "is above 1, and the trl trainer runs on one node."
            problems.append(Problem("allocation_nodes", cause, use_verl))
        return [*dict.fromkeys(problems), *super().plan_problems()]

    def fetch(self) -> None:
        for model in self.models.values():
            model.download()

    def try_imports(self) -> None:
        argv = [trainer_python(self.site), "-c", _TRY_IMPORTS]
        ask_payload(self.site, wrap(self.site, argv, cwd=PAYLOAD, variables=_OFFLINE), None)
