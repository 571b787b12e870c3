"""The checks of `doctor`. They submit nothing, and leave nothing behind."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...launch.environment import missing_programs
from ...launch.model_files import plan_models
from ...launch.trainer import Trainer, trainer_for
from ...protocols.counts import counted
from ...protocols.errors import InputError, Problem
from ...protocols.planning.load import load_plan
from ...protocols.planning.plan import Plan
from ...results.store.campaign import folder_problems
from ...slurm.cli_calls import SlurmError, cluster_settings, slurm
from ...slurm.dry_run import array_size_under, job_limit
from ...slurm.request import path_problems, plan_request, slurm_line, with_script_cluster
from ...slurm.site import Site, with_default_cluster
from ...slurm.site_setup import adopt_setup
from ..preflight import (
    frozen_problems,
    local_problems,
    no_room_problem,
    submit_limit_note,
    try_request,
)
from ..upgrade import upgrade_problems

_MIB_PER_RUN = 5  # a usual log, events and trace
_LEAST_FREE_MIB = 100
_NODE_LOCAL_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


@dataclass(frozen=True)
class Check:
    """One row of `doctor`."""

    name: str
    status: str  # ok, warning, failed or skipped
    detail: str
    problems: list[Problem] = field(default_factory=list)


def usual_executor(plan: Plan | None, site: Site) -> str:
    wants_gpus = plan is None or plan.protocol.vendor.is_gpu
    names_slurm = site.cluster or site.partition
    return "slurm" if names_slurm or (wants_gpus and shutil.which("sbatch")) else "local"


def check_site(site: Site, executor: str) -> Iterator[Check]:
    """Check, without a protocol, whether the site could run verl on one GPU."""
    plan = load_plan("host_capacity")
    smallest = {
        "allocation_nodes": 1,
        "allocation_gpus": 1,
        "cpus_per_task": 1,
        "host_memory_mib": None,
    }
    plan = replace(plan, protocol=plan.protocol.model_copy(update=smallest))
    if executor == "slurm":
        yield from _slurm_checks(plan, site)
    else:
        unchecked = "not checked; to check it, give --executor slurm"
        absent = "no sbatch here, so only --executor local will work"
        yield Check("slurm", "warning", unchecked if shutil.which("sbatch") else absent)
    yield _folder_check(site.campaigns_folder, 0, executor, [])
    with _after_setup(site) as setup:
        yield setup
        yield _trainer_check(trainer_for(plan, site))


def check_campaign(plan: Plan, site: Site, folder: Path, executor: str) -> Iterator[Check]:
    trainer = trainer_for(plan, site)
    size = f"{counted(plan.run_count, 'run')}, at most {plan.max_reserved_gpu_hours:.4g} GPU-hours"
    protocol = _check("protocol", size, trainer.plan_problems)
    if plan.warnings and not protocol.problems:
        protocol = Check("protocol", "warning", " ".join(plan.warnings))
    yield protocol
    count = len(plan.protocol.data_sha256) + len(plan.protocol.implementation_sha256)
    hashes = _check("hashes", f"{count} pinned files match", lambda: frozen_problems(plan, site))
    unfrozen = Check("hashes", "warning", "nothing is pinned; see `rlvram freeze`")
    yield hashes if count or hashes.problems else unfrozen
    if executor == "slurm":
        yield from _slurm_checks(plan, site)
    else:
        yield _check("this machine", "matches the protocol", lambda: local_problems(plan))
    taken = [*path_problems(folder), *folder_problems(folder, plan, rehearsal=False)]
    taken = upgrade_problems(folder) or taken
    yield _folder_check(folder, plan.run_count, executor, taken)
    with _after_setup(site) as setup:
        yield setup
        yield (environment := _trainer_check(trainer))
        yield from (inputs := list(_input_checks(trainer)))
        if plan.protocol.script and not (protocol.problems or setup.problems):
            yield _script_inputs_check(plan, site)
        lacks_inputs = any(check.problems for check in inputs)
        for name, when_ok, problems, needs_inputs in trainer.slow_checks():
            if environment.problems or (needs_inputs and lacks_inputs):
                also = ", the data and the model" if needs_inputs else ""
                yield Check(name, "skipped", f"needs the trainer{also}")
            else:
                yield _check(name, when_ok, problems)


def _check(name: str, when_ok: str, find: Callable[[], Iterable[Problem]]) -> Check:
    try:
        problems = list(find())
    except InputError as error:
        problems = error.problems
    return _failed(name, problems) if problems else Check(name, "ok", when_ok)


def _failed(name: str, problems: list[Problem]) -> Check:
    more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    return Check(name, "failed", f"{problems[0].place}: {problems[0].cause}{more}", problems)


def _slurm_checks(plan: Plan, site: Site) -> Iterator[Check]:
    try:
        site = with_default_cluster(with_script_cluster(plan, site))
        problems, waits = try_request(plan, site)
    except InputError as error:
        problems, waits = error.problems, False
    if problems:
        yield _failed("sbatch", problems)
        return
    if waits:
        detail = "the nodes that suit the request are drained, down or reserved, so jobs will wait"
        yield Check("sbatch", "warning", detail)
    else:
        yield Check("sbatch", "ok", f"accepts the request. {slurm_line(plan, site)}".rstrip(". "))
    yield _submit_limit_check(plan, site)
    try:
        slurm("sacct", "--noheader", "--allocations", "--starttime=now", cluster=site.cluster)
    except SlurmError as error:
        detail = f"allocation costs and queue wait will be unknown ({error})"
        yield Check("sacct", "warning", detail)
    else:
        yield Check("sacct", "ok", "answers")


def _submit_limit_check(plan: Plan, site: Site) -> Check:
    jobs, stated = plan.most_allocations, site.max_submitted_jobs
    size = cluster_settings(site.cluster).max_array_size
    limit = job_limit(plan_request(plan, site), jobs, size, stated)
    if limit is None:
        return Check("submit limit", "ok", f"allows an array of {min(jobs, size)}")
    if limit == stated:
        return Check("submit limit", "ok", f"allows {limit} jobs, so each array queues the next")
    if not array_size_under(limit):
        return _failed("submit limit", [no_room_problem(limit)])
    return Check("submit limit", "warning", submit_limit_note(limit))


def _folder_check(folder: Path, runs: int, executor: str, problems: list[Problem]) -> Check:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    fix = "set campaign_root in the site file, or give --out."
    free_mib, needed_mib = 0, _LEAST_FREE_MIB + runs * _MIB_PER_RUN
    try:
        with tempfile.TemporaryFile(dir=existing) as trial:  # a quota shows only in a write
            trial.write(os.urandom(2**16))
            trial.flush()
            os.fsync(trial.fileno())
        free_mib = shutil.disk_usage(existing).free // 2**20
    except OSError as error:
        problems.append(Problem(str(existing), f"cannot be written: {error.strerror}.", fix))
    else:
        if free_mib < needed_mib:
            cause = f"has {free_mib:,} MiB free; the evidence needs about {needed_mib:,}."
            problems.append(Problem(str(existing), cause, fix))
    if problems:
        return _failed("folder", problems)
    if executor == "slurm" and any(map(folder.is_relative_to, _NODE_LOCAL_FOLDERS)):
        return Check("folder", "warning", f"compute nodes may not share {folder}")
    return Check("folder", "ok", f"{folder} is writable, {free_mib / 1024:,.0f} GiB free")


def _trainer_check(trainer: Trainer) -> Check:
    try:
        versions = trainer.probe()
        trainer.try_imports()
    except InputError as error:
        return _failed("trainer", error.problems)
    found = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Check("trainer", "ok", found or "its program is there")


def _input_checks(trainer: Trainer) -> Iterator[Check]:
    if not trainer.framework.needs_model:
        return
    models = plan_models(trainer.plan, trainer.site)
    absent = [problem for model in models.values() for problem in model.missing()]
    told = [*absent, *missing_programs(trainer.site)]
    files = f"{len(trainer.input_files())} files are there"
    yield _check("data", files, lambda: (p for p in trainer.missing_inputs() if p not in told))
    yield _check("model", f"{', '.join(models)} is there", lambda: absent)


def _script_inputs_check(plan: Plan, site: Site) -> Check:
    trainer = trainer_for(plan, site.model_copy(update={"setup": []}))  # those lines have run
    inputs = trainer.look_at_inputs(in_allocation=False)
    told = missing_programs(trainer.site)  # the trainer's check has reported these
    if problems := [*(p for p in trainer.missing_inputs() if p not in told), *inputs.problems]:
        return _failed("inputs", problems)
    if inputs.notes:
        return Check("inputs", "warning", " ".join(inputs.notes))
    name = plan.protocol.trainer_name
    paths = inputs.found[name]["paths"] if name in inputs.found else []
    framework = " in ".join([f"{name} {inputs.framework_version}".strip(), *paths])
    return Check("inputs", "ok", f"{framework}, the model and the data are there")


@contextmanager
def _after_setup(site: Site) -> Iterator[Check]:
    """Take on the environment that the site's set-up lines leave, as an allocation would."""
    before = dict(os.environ)
    try:
        if site.setup:
            yield _check("set-up lines", "ran here", lambda: adopt_setup(site.setup))
        else:
            yield Check("set-up lines", "skipped", "the site has none")
    finally:
        os.environ.clear()
        os.environ.update(before)
