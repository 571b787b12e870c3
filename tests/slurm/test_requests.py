"""What a site or a user's environment does to the request, and nodes that are out of service."""

import json

import pytest
from support.campaigns import wait_for
from support.slurm import NODE
from support.study import FITS, unresolved

from rlvram.orchestrator.preflight import try_request
from rlvram.protocols.planning.load import load_plan
from rlvram.slurm.job_environment import overriding_variables
from rlvram.slurm.request import plan_request
from rlvram.slurm.site import Site

ON_SLURM = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-4")]


def on_slurm(test):
    return ON_SLURM[0](ON_SLURM[1](test))


@pytest.mark.parametrize(
    ("way", "options"),
    [("mem", {"mem": "384G"}), ("mem-per-cpu", {"mem-per-cpu": "6G"}), ("none", {})],
)
def test_host_memory_is_asked_for_in_the_sites_way(way, options):
    request = plan_request(load_plan("host_capacity"), Site(memory_request=way))
    assert {name: value for name, value in request.items() if "mem" in name} == options


@on_slurm
def test_too_little_default_memory_costs_no_claim_and_memory_for_each_cpu_suffices(study, slurm):
    study.write(cpus_per_task=3, host_memory_mib=4000)
    study.submit("run", "--site", study.write_site(memory_request="none"))
    slurm.wait_until_empty()
    assert "3,072 MiB" in study.check(unresolved("not_started"))["slots"][0]["detail"]
    study.submit("run", "--site", study.write_site(memory_request="mem-per-cpu"))
    slurm.wait_until_empty()
    job = study.check(FITS)["allocations"][1]["job_id"]
    assert "MinMemoryCPU=1334M" in slurm.run("scontrol", "show", "job", job)


@pytest.fixture
def drained(slurm):
    slurm.run("scontrol", "update", f"NodeName={NODE}", "State=DRAIN", "Reason=repair")
    yield
    slurm.run("scontrol", "update", f"NodeName={NODE}", "State=RESUME")
    wait_for(lambda: slurm.run("sinfo", "-ho%T") == "idle")


@on_slurm
def test_drained_nodes_are_a_wait_but_hide_no_impossible_request(study, slurm, drained):
    for keys, site in [
        ({"cpus_per_task": 500}, {}),
        ({"allocation_gpus": 13}, {}),
        ({"host_memory_mib": 2_000_000}, {}),
        ({"host_memory_mib": 2_000_000, "cpus_per_task": 100}, {"memory_request": "mem-per-cpu"}),
        ({}, {"gpu_request": "gres", "gpu_type": "h100"}),
        ({}, {"constraint": "h100"}),
    ]:
        study.write(**keys)
        [problem], waits = try_request(load_plan(study.protocol), Site(**site))
        assert "refuses the request" in problem.cause
        assert not waits
    study.write(cpus_per_task=192, allocation_gpus=12)
    report = json.loads(study.rlvram("doctor", study.protocol, "--json").stdout)
    [check] = [check for check in report["checks"] if check["name"] == "sbatch"]
    assert (check["status"], "drained" in check["detail"]) == ("warning", True)
    study.submit("run")
    assert list(slurm.jobs().values()) == ["PENDING"]


@on_slurm
def test_sbatch_variables_cost_a_script_no_claim_and_do_not_reach_run(study, slurm):
    study.write()
    study.variables |= {"SBATCH_GPUS": "2", "SBATCH_REQUEUE": "1", "SBATCH_ARRAY_INX": "0"}
    study.submit("script")
    slurm.wait_until_empty()
    detail = study.check(unresolved("not_started"))["slots"][0]["detail"]
    assert "unset SBATCH_ARRAY_INX SBATCH_REQUEUE SBATCH_GPUS" in detail

    study.submit("run")
    slurm.wait_until_empty()
    jobs = study.check(FITS)["allocations"]
    assert jobs[0]["gpus"] == 2
    request = slurm.run("scontrol", "show", "job", jobs[1]["job_id"])
    assert "Requeue=0" in request
    assert "gres/gpu=1" in request


@on_slurm
def test_fewer_cpus_than_the_protocols_cost_no_claim(study, slurm):
    study.write(cpus_per_task=4)
    study.sbatch("--cpus-per-task=2", study.write_script())
    slurm.wait_until_empty()
    assert "2 of the protocol's 4" in study.check(unresolved("not_started"))["slots"][0]["detail"]


@pytest.mark.parametrize(
    ("name", "value", "site", "overrides"),
    [
        ("SBATCH_TIMELIMIT", "10", {}, True),
        ("SBATCH_TIMELIMIT", "00:55:00", {}, False),
        ("SBATCH_EXCLUSIVE", "", {}, True),
        ("SBATCH_EXCLUSIVE", "", {"sbatch_options": {"exclusive": "true"}}, False),
        ("SBATCH_MEM_PER_CPU", "1G", {}, True),
        ("SBATCH_MEM_PER_CPU", "1G", {"memory_request": "none"}, False),
        ("SBATCH_GRES", "gpu:1", {}, True),
        ("SBATCH_GRES", "nvme:100", {}, False),
        ("SBATCH_GRES", "nvme:100", {"gpu_request": "gres"}, True),
        ("SBATCH_ACCOUNT", "lab", {}, False),
    ],
)
def test_only_variables_that_change_the_request_count(monkeypatch, name, value, site, overrides):
    request = plan_request(load_plan("host_capacity"), Site(**site))
    monkeypatch.setenv(name, value)
    assert overriding_variables(request) == []  # set later, by the set-up lines
    monkeypatch.setenv("RLVRAM_SBATCH_VARIABLES", name)
    assert overriding_variables(request) == [name] * overrides


@on_slurm
def test_oom_kill_step_is_declined_and_is_host_memory_where_it_strikes(study, slurm):
    """Slurm 22.05 has neither the setting nor the option, so wrappers stand in for a newer one."""
    study.write("pause()")
    assert "oom-kill-step" not in study.write_script().read_text()
    setting = "echo 'TaskPluginParam = OOMKillStep'"
    study.wrap_program("scontrol", f'$real "$@" && if [[ $2 == config ]]; then {setting}; fi')
    assert "#SBATCH --oom-kill-step=0\n" in study.write_script().read_text()
    taken_out = 'sed -i.given /oom-kill-step/d "$1"; mv "$1.given" given.sh'
    study.wrap_program(
        "sbatch", f'if [[ -f $1 ]]; then {taken_out}; fi; sed /oom-kill/d | $real "$@"'
    )
    study.run("--executor=slurm", "--no-wait", input="")
    assert "#SBATCH --oom-kill-step=0\n" in (study.folder / "given.sh").read_text()

    study.wait_for_pause()
    [job] = slurm.jobs()
    step = [study.process(role) for role in ("claim", "supervisor", "sampler", "trainer")]
    for end in "suspend", "kill":  # none may live to write a record
        for process in step:
            getattr(process, end)()
    slurm.wait_until_empty()
    slurm.accounts(job, "State")
    study.wrap_program("sacct", '$real "$@" | sed -E "s/FAILED|CANCELLED[^|]*/OUT_OF_MEMORY/"')
    study.status()
    study.check(unresolved("host_memory"))
