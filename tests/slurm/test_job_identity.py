"""A campaign finds its own jobs and no others: on another cluster, renamed, or with reused ids."""

import signal

import pytest
from support.campaigns import wait_for
from support.slurm import FAR
from support.study import FITS, unresolved

from rlvram.orchestrator.queue_state import current_activity
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.history import History

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-2")]
LATER = {"begin": "now+1hour"}


@pytest.mark.parametrize("route", ["run", "sbatch -M"])
def test_renamed_jobs_on_another_cluster_are_followed_stopped_and_billed(study, slurm, far, route):
    study.write("pause()", evaluation_seeds=[1, 2])
    if route == "run":
        study.submit("run", "--site", study.write_site(cluster=FAR))
    else:
        study.sbatch("-M", FAR, study.write_script())
    study.wait_for_pause()
    running, pending = sorted(far.jobs())
    far.run("scontrol", "update", f"JobId={running.partition('_')[0]}", "JobName=renamed")
    study.variables["SLURM_CLUSTERS"] = "test"  # the record counts, not today's environment
    jobs = study.status()["jobs"]
    assert sorted((j["job_id"], j["name"]) for j in jobs) == [
        (running, "renamed"),
        (pending, "renamed"),
    ]
    assert "Submitted 0 of 2" in study.run("--executor=slurm", "--no-wait").stderr

    study.rlvram("stop", study.out, "--reason=enough")
    assert far.jobs() == {running: "RUNNING"}
    study.resume()
    far.wait_until_empty()
    [[elapsed]] = far.accounts(running, "ElapsedRaw")
    audit = study.check(FITS, unresolved("stopped"))
    assert audit["costs"]["allocation_gpu_seconds"] == int(elapsed)


def test_the_environment_names_the_cluster_and_a_wrong_one_is_refused(study, slurm, far):
    study.write()
    options = "--executor=slurm", "--no-wait", "--site", study.write_site(sbatch_options=LATER)
    for name, cause in ("nowhere", "No cluster 'nowhere'"), ("far,test", "should name one cluster"):
        study.variables["SBATCH_CLUSTERS"] = name
        assert cause in study.run(*options, exit_code=2).stderr
    study.variables["SBATCH_CLUSTERS"] = FAR
    study.run(*options)
    assert (len(far.jobs()), slurm.jobs()) == (1, {})
    del study.variables["SBATCH_CLUSTERS"]
    assert study.status()["claims"]["queued"] == 1


def test_jobs_are_found_from_the_login_node_of_another_cluster(study, slurm, far):
    study.write()
    study.submit("run", "--site", study.write_site(sbatch_options=LATER))
    study.variables |= far.variables
    assert study.status()["claims"]["queued"] == 1
    study.rlvram("stop", study.out, "--reason=enough")
    assert slurm.jobs() == {}


def test_a_scripts_jobs_are_found_where_clusters_cannot_be_named(study, slurm):
    study.write("pause()", evaluation_seeds=[1, 2])
    study.submit("script")
    study.wait_for_pause()
    settings = (slurm.folder / "slurm.conf").read_text().splitlines()
    plain = study.folder / "no-accounting.conf"
    plain.write_text("\n".join(line for line in settings if "Accounting" not in line))
    study.variables["SLURM_CONF"] = str(plain)
    assert study.status()["claims"]["queued"] == 1


def test_a_renamed_job_that_its_submitter_never_recorded_is_replaced(study, slurm):
    study.write()
    site = study.write_site(sbatch_options=LATER)
    renaming = '[[ $1 == --test-only ]] && exec $real "$@"\n$real --job-name=renamed "$@"\n'
    study.wrap_program("sbatch", f"{renaming}kill -KILL $PPID")
    assert study.start("run", "--executor=slurm", "--site", site).wait(120) == -signal.SIGKILL
    [abandoned] = slurm.jobs()
    study.wrap_program("sbatch", renaming)
    study.submit("run", "--site", site)
    [job] = slurm.jobs()
    assert job != abandoned
    assert study.status()["claims"]["queued"] == 1


@pytest.mark.parametrize("route", ["run", "script"])
def test_a_reused_id_is_not_cancelled_billed_or_waited_for(study, start_far, route, monkeypatch):
    study.write("pause()", launch=1, evaluation_seeds=[1, 2])
    site = study.write_site(cluster=FAR)
    with start_far() as far:
        study.submit(route, "--site", site)
        study.wait_for_pause()
        ours = min(far.jobs())
        far.cancel_all()  # leaves the allocation with no end record
        [[elapsed]] = far.accounts(ours, "ElapsedRaw")
    array = ours.partition("_")[0]
    with start_far(array) as far:
        other = ("--array=0-1", "--gpus=4", "--output=/dev/null", "--wrap=sleep 600")
        assert far.run("sbatch", "--parsable", *other, cwd="/") == array
        wait_for(lambda: set(far.jobs().values()) == {"RUNNING"})
        wait_for(lambda: "RUNNING" in far.run("sacct", "-XnPD", f"--jobs={ours}", "-oState"))

        status = study.status()
        assert (status["at_work"], status["jobs"]) == (False, [])
        assert status["costs"]["allocation_gpu_seconds"] == int(elapsed)
        monkeypatch.setattr("rlvram.results.store.history.is_alive", lambda _: None)  # other node
        campaign = open_campaign(study.out)
        assert History(campaign, current_activity(campaign).queue).running_allocations == {}
        study.rlvram("stop", study.out, "--now", "--reason=enough")
        assert list(far.jobs().values()) == ["RUNNING"] * 2


def test_two_of_a_campaigns_own_jobs_with_one_id_are_both_billed(study, start_far):
    study.write()
    script = study.write_script("--site", study.write_site(cluster=FAR))
    for _ in range(2):
        with start_far() as far:
            array = study.sbatch(script).partition(";")[0]
            far.wait_until_empty()
            rows = far.accounts(array, "ElapsedRaw")
    jobs = study.check(FITS)["allocations"]
    assert [(job["job_id"], job["claims"]) for job in jobs] == [
        (f"{array}_0", [0]),
        (f"{array}_0", []),
    ]
    assert sorted(job["seconds"] for job in jobs) == sorted(int(seconds) for [seconds] in rows)
