"""GRPO with LoRA through trl and peft, on GPUs or, for the host device, on the CPU."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ...protocols.errors import Problem
from ...protocols.workloads import WORKLOADS
from ..data.workload_files import WorkloadFiles, plan_workloads, reward_files
from ..environment import (
    PAYLOAD,
    ask_payload,
    missing_programs,
    probe_packages,
    trainer_python,
    wrap,
)
from ..model_files import Model, plan_models
from ..trainer import Invocation, RunContext, Trainer
from .unused_columns import comparison_problems

PACKAGES = ("trl", "torch", "peft", "transformers", "datasets", "accelerate")
GENERATED = "generated"  # the workload whose prompts the trainer makes up

# In the trainer's own order: one import can load a library that another would not find.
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
    # Freed tensors go back to the system. In glibc's heap their holes move a peak by a quarter.
    "MALLOC_MMAP_THRESHOLD_": "131072",
}
# Left by an outer launcher, these would make one process wait for peers that do not exist.
_LAUNCHER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("ACCELERATE_*", "PMI_*", "OMPI_COMM_*"),
)


class TrlTrainer(Trainer):
    """Runs payload/trl_grpo.py, under torchrun if there are several ranks."""

    @cached_property
    def models(self) -> dict[str, Model]:
        return plan_models(self.plan, self.site)

    @cached_property
    def workloads(self) -> dict[str, WorkloadFiles]:
        return plan_workloads(self.plan, self.site)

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
            unset=_LAUNCHER_VARIABLES,
        )

    def plan_problems(self) -> list[Problem]:
        problems = [*dict.fromkeys(self._row_problems()), *comparison_problems(self.plan)]
        if self.plan.protocol.allocation_nodes > 1:
            cause = "is above 1, and the trl trainer runs on one node."
            fix = 'leave it out, or use trainer "verl".'
            problems.append(Problem("allocation_nodes", cause, fix))
        return problems

    def _row_problems(self) -> Iterator[Problem]:
        """A result must not name data or a feature that its run did not have."""
        known = [GENERATED, *WORKLOADS, *self.plan.protocol.workloads]
        for row in self.plan.configurations.values():
            if row.workload_id not in known:
                fix = f"use one of {', '.join(known)}, or list it under workloads."
                yield Problem(f"workload_id {row.workload_id}", "is no workload.", fix)
            is_asked_for = {
                "parameter_offload": row.parameter_offload,
                "optimizer_offload": row.optimizer_offload,
                "rollout_tp_size": row.rollout_tp_size > 1,
                "val_before_train": row.val_before_train,
                "test_freq": row.test_freq > 0,
            }
            for column in filter(is_asked_for.get, is_asked_for):
                cause = "asks for what the trl trainer cannot do."
                yield Problem(column, cause, 'leave it out, or use trainer "verl".')

    def input_folders(self) -> list[Path]:
        return [folder for model in self.models.values() for folder in (model.root, model.folder)]

    def input_files(self) -> dict[str, Path]:
        return {files.train.name: files.train.path for files in self.workloads.values()}

    def code_files(self) -> dict[str, Path]:
        return reward_files(self.workloads.values())

    def fetch(self) -> None:
        for model in self.models.values():
            model.download()

    def missing_inputs(self) -> list[Problem]:
        problems = missing_programs(self.site)
        for name, files in self.workloads.items():
            fix = (
                f"run `rlvram prepare PROTOCOL`, or set workload_id to {GENERATED}."
                if files.built_in
                else "correct it under workloads, or put the file there."
            )
            problems += [
                Problem(str(file.path), f"is missing, and workload {name} needs it.", fix)
                for file in (files.train, files.own_reward)
                if file and not file.path.is_file()
            ]
        return problems + [problem for model in self.models.values() for problem in model.missing()]

    def probe(self) -> dict[str, str]:
        return probe_packages(self.site, PACKAGES)

    def try_imports(self) -> None:
        argv = [trainer_python(self.site), "-c", _TRY_IMPORTS]
        ask_payload(self.site, wrap(self.site, argv, cwd=PAYLOAD, variables=_OFFLINE), None)
