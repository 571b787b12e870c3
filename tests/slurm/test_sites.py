"""A site file means the same to `run` and to the script."""

import json
import sys

import pytest
from support.campaigns import launches, pair
from support.study import FITS, OUT_OF_MEMORY, unresolved

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-2")]
both_routes = pytest.mark.parametrize("route", ["run", "script"])
SAVE_ENVIRONMENT = 'Path(f"environment-{os.getpid()}").write_text(json.dumps(dict(os.environ)))'
AWKWARD = """a b'c"d,e$HOME;#(f)`id`"""


def trainer_environments(study):
    files = [study.protocol.parent / f"environment-{pid}" for *_, pid in launches(study.protocol)]
    return [json.loads(file.read_text()) for file in files]


def files_with_secrets(study):
    files = [path for path in study.out.rglob("*") if path.is_file()]
    return [path for path in files if b"secret-of" in path.read_bytes()]


def test_a_job_on_gpus_4_to_7_trains_and_samples_on_those(study, slurm, nvml):
    study.sbatch("--gpus=4", "--output=/dev/null", "--wrap=sleep 600", cwd="/")
    nvml.set([0, 1, 2, 3], base_mib=30000)
    rows = [{"configuration_id": f"on-{n}", "gpu_count": n} for n in (2, 4)]
    code = f"{SAVE_ENVIRONMENT}\nif config['gpu_count'] == 2: sys.exit(OUT_OF_MEMORY)"
    study.write(code, design="paired", allocation_gpus=4, configurations=rows)
    audit = json.loads(study.run("--executor", "slurm", "--json").stdout)
    slurm.cancel_all()

    study.check(OUT_OF_MEMORY, FITS)
    [claim] = study.record("plan.json")["claims"]
    seen = trainer_environments(study)
    for run, slot, environment in zip(claim["runs"], audit["slots"], seen, strict=True):
        indices = [4 + ordinal for ordinal in run["ordinals"]]
        uuids = [nvml.uuids[index] for index in indices]
        assert environment["CUDA_VISIBLE_DEVICES"] == ",".join(map(str, indices))
        assert environment["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
        assert environment["RLVRAM_GPU_UUIDS"] == ",".join(uuids)
        assert [device["uuid"] for device in slot["devices"]] == uuids


def test_a_campaign_through_a_wrapper_costs_what_sacct_says(study, slurm):
    kept = "FAKE_NVML_STATE=$FAKE_NVML_STATE STUDY_UNDER_TEST=$STUDY_UNDER_TEST"
    wrapper = study.wrap_program("container", f'exec env -i {kept} INSIDE=yes "$@"')
    site = study.write_site(wrapper=[str(wrapper)])
    study.write(SAVE_ENVIRONMENT, evaluation_seeds=[1, 2], **pair())
    audit = json.loads(study.run("--executor", "slurm", "--site", site, "--json").stdout)

    study.check(*[FITS] * 4)
    assert [environment["INSIDE"] for environment in trainer_environments(study)] == ["yes"] * 4
    [array] = study.record("submissions/00001.jobs.json")["job_ids"]
    rows = [list(map(int, row)) for row in slurm.accounts(array, "ElapsedRaw", "Submit", "Start")]
    costs = audit["costs"]
    assert costs["allocation_gpu_seconds"] == sum(2 * elapsed for elapsed, _, _ in rows)
    assert costs["queue_wait_seconds"] == sum(start - submit for _, submit, start in rows) > 0
    assert 0 < costs["task_gpu_seconds"] < costs["invocation_gpu_seconds"]
    assert costs["invocation_gpu_seconds"] < costs["allocation_gpu_seconds"]
    study.wrap_program("sacct", "exit 1")  # as on a laptop
    assert study.status()["costs"] == costs


def test_a_broken_trainer_environment_stops_the_campaign(study, slurm):
    study.write("import verl_is_not_installed", launch=1, evaluation_seeds=[1, 2, 3])
    done = study.run("--executor", "slurm", exit_code=1)

    audit = study.check(unresolved("configuration"), *[unresolved("stopped")] * 2)
    assert audit["untaken_claims"] == [1, 2]
    assert "verl_is_not_installed" in audit["stops"][0]["reason"]
    assert "--lift" in done.stderr
    assert "is stopped" in study.run("--executor", "slurm", exit_code=2).stderr


@pytest.mark.parametrize("options", [["--rehearse"], []])
def test_an_environment_that_cannot_start_burns_no_claim(study, slurm, options):
    broken = study.wrap_program("container", "echo 'FATAL: no image' >&2; exit 255")
    study.write(evaluation_seeds=[1, 2])
    study.submit("script", *options, "--site", study.write_site(wrapper=[str(broken)]))
    slurm.wait_until_empty()

    audit = study.check(*[unresolved("stopped")] * 2)
    assert audit["untaken_claims"] == [0, 1]
    assert "FATAL: no image" in audit["stops"][0]["reason"]


@both_routes
def test_options_set_up_and_awkward_text_arrive_and_no_secret_is_kept(study, slurm, route):
    slurm.run("sacctmgr", "--immediate", "add", "account", "lab", check=False)  # once is enough
    slurm.run("sacctmgr", "--immediate", "add", "user", "root", "account=lab", check=False)
    study.folder /= AWKWARD
    study.out = study.folder / "campaign"
    study.write(SAVE_ENVIRONMENT)
    study.variables["HF_TOKEN"] = "secret-of-the-shell"
    comment = f"{AWKWARD} 100% \\d"
    site = study.write_site(
        partition="gpu",
        account="lab",
        gpu_request="gres",
        sbatch_options={"comment": comment, "nice": 7},
        setup=["export PASSES=$((PASSES + 1)) API_KEY=secret-of-the-set-up", "cd /"],
        environment={"WANDB_API_KEY": f"secret-of-the-site {comment}"},
    )
    study.submit(route, "--site", site)
    slurm.wait_until_empty()

    [job] = study.check(FITS)["allocations"]
    request = slurm.run("scontrol", "show", "job", job["job_id"])
    for part in (f"Comment={comment}", "Account=lab", "Nice=7", "TresPerNode=gres:gpu:1"):
        assert part in request
    [environment] = trainer_environments(study)
    assert environment["PASSES"] == "1"
    assert environment["API_KEY"] == "secret-of-the-set-up"
    assert environment["HF_TOKEN"] == "secret-of-the-shell"
    assert environment["WANDB_API_KEY"] == f"secret-of-the-site {comment}"
    assert files_with_secrets(study) == []


def test_the_local_executor_runs_the_set_up_too_and_keeps_no_secret(study):
    study.write(SAVE_ENVIRONMENT)
    study.run("--site", study.write_site(setup="export API_KEY=secret-of-the-set-up"))
    study.check(FITS)
    assert trainer_environments(study)[0]["API_KEY"] == "secret-of-the-set-up"
    assert files_with_secrets(study) == []


def test_a_script_runs_the_set_up_of_a_site_that_it_meets_later(study, slurm):
    study.out = study.folder / "100%j"
    study.write(SAVE_ENVIRONMENT)
    script = study.write_script()
    study.variables["RLVRAM_SITE"] = str(study.write_site(setup="export PASSES=$((PASSES + 1))"))
    study.sbatch(script)
    slurm.wait_until_empty()

    study.check(FITS)
    assert trainer_environments(study)[0]["PASSES"] == "1"


@both_routes
def test_modules_in_the_users_folder_shadow_nothing(study, slurm, route):
    study.write()
    script, here = study.write_script(), study.folder / "here"
    here.mkdir()
    for name in ("queue", "launch", "submitit", "click"):
        (here / f"{name}.py").write_text("raise SystemExit('shadowed')")
    if route == "run":
        program = f"{sys.prefix}/bin/rlvram"
        slurm.run(program, "run", study.protocol, "--out", study.out, "--executor=slurm", cwd=here)
    else:
        study.variables["RLVRAM_PYTHON"] = sys.executable
        study.sbatch(script, cwd=here)
    slurm.wait_until_empty()
    study.check(FITS)


@both_routes
def test_a_plan_larger_than_the_array_limit_runs_within_its_cap(study, slurm, route):
    study.write(evaluation_seeds=[1, 2, 3, 4, 5], cap={"max_concurrent_allocations": 2})
    study.submit(route, "--site", study.write_site(max_array_size=2))
    slurm.wait_until_empty(300)

    audit = study.check(*[FITS] * 5)  # the audit checks the cap
    assert len({job["job_id"].partition("_")[0] for job in audit["allocations"]}) == 3
    assert len(audit["allocations"]) == 5


def test_the_array_limit_is_asked_of_slurm(study, slurm):
    study.write(evaluation_seeds=list(range(14)))
    assert "#SBATCH --array=0-11%1\n" in study.write_script().read_text()
    study.submit("run", "--site", study.write_site(sbatch_options={"begin": "now+1hour"}))
    assert len(slurm.jobs()) == 14
    assert len(study.record("submissions/00001.jobs.json")["job_ids"]) == 2
    assert study.status()["claims"]["queued"] == 14
    assert "Submitted 0 of 14" in study.run("--executor", "slurm", "--no-wait").stderr
