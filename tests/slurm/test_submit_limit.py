"""A campaign that is larger than MaxSubmitJobs, which is 4 on the second cluster."""

import json
import shutil

import pytest
from support.campaigns import wait_for
from support.slurm import FAR, LIMITED_QOS, NODE
from support.study import FITS, unresolved

from rlvram.orchestrator.job_arrays import new_submission, queue_next_array
from rlvram.protocols.planning.load import load_plan
from rlvram.results.store import two_part
from rlvram.results.store.campaign import ensure_campaign
from rlvram.results.store.history import record_stop
from rlvram.slurm.site import Site

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-3")]
LIMITED = {"cluster": FAR, "qos": LIMITED_QOS}
FIVE = {"evaluation_seeds": [1, 2, 3, 4, 5], "cap": {"max_concurrent_allocations": 3}}
# As a job_submit plugin would. The first name on the command line is replaced too.
RENAMING = 'exec $real --job-name=renamed "${@/#--job-name=*/--job-name=renamed}"'


def hold_other_jobs(far, count):
    options = f"--qos={LIMITED_QOS}", f"--array=1-{count}", "--hold", "--wrap=true"
    return far.run("sbatch", "--parsable", *options, cwd="/")


@pytest.mark.parametrize(
    ("route", "key"), [("run", {"max_array_size": 3}), ("script", {"max_submitted_jobs": 4})]
)
def test_it_finishes_with_no_process_on_the_login_node(study, far, route, key):
    study.write('assert os.environ["PASSES"] == "1"; pause()', **FIVE)
    study.wrap_program("sbatch", RENAMING)
    site = study.write_site(**LIMITED, **key, setup="export PASSES=$((PASSES + 1))")
    study.submit(route, "--site", site)
    study.wait_for_pause(2)
    wait_for((study.out / "submissions/00002.jobs.json").exists)
    status = study.status()
    assert status["claims"] == {"finished": 0, "running": 2, "queued": 3, "unsubmitted": 0}
    assert [job["name"] for job in status["jobs"]] == ["renamed"] * 4
    assert "Submitted 0 of 5" in study.run("--executor=slurm", "--no-wait", "--site", site).stderr
    study.resume()
    far.wait_until_empty(300)
    audit = study.check(*[FITS] * 5)
    assert sorted(job["claims"] for job in audit["allocations"]) == [[0], [1], [2], [3], [4]]


def test_later_arrays_keep_the_variables_that_the_first_relied_on(study, slurm):
    study.write(evaluation_seeds=[1, 2, 3], host_memory_mib=4000)
    study.variables["SBATCH_MEM_PER_NODE"] = "4000"
    study.submit("script", "--site", study.write_site(memory_request="none", max_submitted_jobs=2))
    slurm.wait_until_empty()
    study.check(FITS, FITS, FITS)
    assert study.record("submissions/00003.json")["follows"] == 2


@pytest.mark.parametrize("loads_slurm", [True, False])
def test_a_job_whose_path_lacks_slurm_still_runs_its_claim(study, slurm, loads_slurm):
    study.write(evaluation_seeds=[1, 2, 3])
    programs = study.folder / "programs"
    programs.mkdir()
    for name in "mktemp", "rm", "env", "sh", "bash":
        (programs / name).symlink_to(shutil.which(name))
    study.wrap_program("sbatch", f'PATH={programs} exec $real "$@"')
    setup = ["export PATH=$PATH:/usr/bin"] * loads_slurm
    site = study.write_site(max_submitted_jobs=2, setup=setup)
    study.submit("run", "--site", site)
    slurm.wait_until_empty()
    study.check(FITS, *[FITS if loads_slurm else unresolved("not_started")] * 2)


def test_other_jobs_delay_the_next_array_and_stop_ends_the_chain(study, far):
    study.write("pause()", **FIVE | {"cap": {}})
    study.submit(
        "run", "--site", study.write_site(**LIMITED, sbatch_options={"begin": "now+1hour"})
    )
    ours = sorted(far.jobs())
    hold_other_jobs(far, 2)
    others = far.jobs().keys() - ours
    far.run("scontrol", "update", f"JobId={ours[0].partition('_')[0]}", "StartTime=now")
    study.wait_for_pause()
    assert len(far.jobs()) == 4  # the first job found no room
    study.resume()
    wait_for(lambda: far.jobs().keys() - others - set(ours))
    assert study.record("submissions/00002.json")["claims"] == [2]  # the second found room for one

    study.rlvram("stop", study.out, "--reason=enough")
    wait_for(lambda: far.jobs().keys() == others)
    assert not study.status()["at_work"]


def test_doctor_and_sbatch_find_the_limit_and_run_refuses_a_full_queue(study, far):
    study.write(**FIVE)
    site = study.write_site(**LIMITED)
    report = json.loads(study.rlvram("doctor", study.protocol, "--site", site, "--json").stdout)
    [check] = [check for check in report["checks"] if check["name"] == "submit limit"]
    assert check["status"] == "warning"
    assert "only 4 more" in check["detail"]
    written = study.rlvram("sbatch", study.protocol, "--site", site)
    assert "--array=0-1%3\n" in written.stdout
    assert "max_submitted_jobs" in written.stderr

    hold_other_jobs(far, 3)
    assert "room for 1 more" in study.run("--executor=slurm", "--site", site, exit_code=2).stderr
    assert len(far.jobs()) == 3
    study.check(*[unresolved("not_started")] * 5)


@pytest.mark.parametrize("obstacle", [None, "stop", "spent cap"])
def test_a_job_queues_the_next_array_once_unless_the_campaign_is_over(
    study, slurm, monkeypatch, obstacle
):
    study.write(**FIVE)
    campaign = ensure_campaign(study.out, load_plan(study.protocol), rehearsal=True)
    first = new_submission(campaign, 1, "sbatch", []) | {"chain": 1, "array_size": 2}
    two_part.begin(campaign.store, "submissions", 1, first)
    own = study.sbatch("--hold", f"--nodelist={NODE}", "--wrap=true")
    monkeypatch.setenv("SLURM_JOB_ID", own)
    monkeypatch.setenv("RLVRAM_JOB_SCRIPT", str(study.wrap_program("job", "true")))
    if obstacle == "stop":
        record_stop(campaign, "stop", "enough")
    elif obstacle:
        monkeypatch.setattr("rlvram.orchestrator.job_arrays.budget_seconds", lambda *_: 100)
    assert [queue_next_array(campaign, 1, Site(), None) for _ in range(2)] == ["", ""]
    assert slurm.run("squeue", "-hro%n").split() == [NODE] * (1 if obstacle else 3)
