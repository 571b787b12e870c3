"""Searches through the real command line, locally and on Slurm, on the stand-in GPU."""

import json
import os
import signal
import subprocess

import pytest
from support.campaigns import launches, rlvram, rlvram_json, wait_for, write_protocol

from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.history import History

pytestmark = pytest.mark.nvml

# Sizes up to 11 are within the margin. Size 6 is the fastest.
TRAINER = """
hold(min(40000, 3400 * config["size"]))
while os.path.exists("wait"):
    time.sleep(0.05)
if config["size"] > 12:
    sys.exit(OUT_OF_MEMORY)
for number in 1, 2:
    time.sleep(0.2)
    until_sampled()
    step(number, tokens=1000 if config["size"] == 6 else 100)
"""


def write_search(folder, sizes=range(1, 17), **search):
    rows = [{"configuration_id": f"s{n}", "size": n, "total_training_steps": 2} for n in sizes]
    search = {"maximize": "size", "max_runs": 9} | search
    keys = {"design": "search", "search": search, "evaluation_seeds": [1, 2]}
    return write_protocol(folder, TRAINER, configurations=rows, **keys)


def assert_each_ran_once(protocol, audit):
    ran = [launch[:2] for launch in launches(protocol)]
    chosen = [(each["configuration_id"], each["seed"]) for each in audit["answer"]["choices"]]
    assert ran == chosen
    claims = {each["claim"] for each in audit["answer"]["choices"]}
    assert len(claims) == len(ran) == audit["answer"]["runs"]
    spares = [each for each in audit["answer"]["choices"] if each["replaces"]]
    assert len(set(ran)) == len(ran) - len(spares)


def test_a_search_proves_the_largest_size_and_its_audit_replays_it(tmp_path, nvml):
    protocol, out = write_search(tmp_path), tmp_path / "out"
    audit = rlvram_json("run", protocol, "--out", out)
    assert (audit["answer"]["configuration_id"], audit["answer"]["undecided"]) == ("s11", [])
    assert_each_ran_once(protocol, audit)
    [allocation] = audit["allocations"]
    assert allocation["claims"] == [each["claim"] for each in audit["answer"]["choices"]]
    unneeded = [slot for slot in audit["slots"] if slot["reason"] == "not_needed"]
    assert len(unneeded) == 32 - audit["answer"]["runs"]
    assert "Answer: s11" in rlvram("run", protocol, "--out", out).stdout
    assert_each_ran_once(protocol, audit)

    store, name = open_campaign(out).store, "choices/00002.json"
    choice = store.read(name)
    (out / name).unlink()
    assert "lost a record" in rlvram("run", protocol, "--out", out, exit_code=2).stderr
    store.create(name, choice | {"previous": choice["previous"] | {"label": "memory_failure"}})
    causes = [each["cause"] for each in rlvram_json("audit", out, exit_code=1)["problems"]]
    assert "rests on memory_failure" in causes[0]
    assert any("but the rule would have" in cause for cause in causes)
    for forgery in {"rule_version": 0}, {"previous": None}, {"seed": 99}, {"purpose": "confirm"}:
        (out / name).unlink()
        store.create(name, choice | forgery)
        assert name in [
            each["place"] for each in rlvram_json("audit", out, exit_code=1)["problems"]
        ]


def test_a_search_for_speed_says_what_it_never_timed(tmp_path, nvml):
    protocol = write_search(tmp_path, [2, 6, 10, 14], maximize="tokens_per_second", baseline="s2")
    answer = rlvram_json("run", protocol, "--out", tmp_path / "out")["answer"]
    assert (answer["configuration_id"], answer["choices"][0]["purpose"]) == ("s6", "baseline")
    assert "s14" in answer["never_timed"]
    assert "Never timed: s14" in rlvram("audit", tmp_path / "out").stdout


def test_a_search_that_proves_nothing_says_so(tmp_path, nvml):
    done = rlvram("run", write_search(tmp_path, [13, 14, 15]), "--out", tmp_path / "out")
    assert "No answer" in done.stdout


def test_a_search_goes_on_after_its_scheduler_and_its_run_are_killed(tmp_path, nvml):
    protocol, out = write_search(tmp_path, range(8, 14)), tmp_path / "out"
    (tmp_path / "wait").touch()
    rlvram("run", protocol, "--out", out, "--no-wait")
    [(lost, *_)] = wait_for(lambda: launches(protocol))
    history = History(open_campaign(out))
    for process in history.submitted_jobs[1]["dispatcher"], history.allocations[1]["process"]:
        os.kill(process["pid"], signal.SIGKILL)
    wait_for(lambda: not rlvram_json("status", out)["at_work"])
    assert not rlvram_json("status", out)["answer"]["finished"]
    (tmp_path / "wait").unlink()
    audit = rlvram_json("run", protocol, "--out", out)
    assert (audit["answer"]["configuration_id"], audit["answer"]["allocations"]) == ("s11", 2)
    [run] = audit["answer"]["unresolved_runs"]
    assert (run["configuration_id"], run["reason"], run["replaced_by"]) == (lost, "interrupted", 2)
    assert_each_ran_once(protocol, audit)


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-4")
@pytest.mark.parametrize("way", ["run", "script in short arrays"])
def test_on_slurm_a_search_goes_on_by_itself_past_a_cancelled_job(tmp_path, slurm, nvml, way):
    protocol, out = write_search(tmp_path, range(9, 14), max_runs=8), tmp_path / "out"
    (tmp_path / "wait").touch()
    if way == "run":
        rlvram("run", protocol, "--out", out, "--executor", "slurm", "--no-wait")
    else:
        (tmp_path / "site.json").write_text(json.dumps({"max_array_size": 2}))
        script = rlvram("sbatch", protocol, "--out", out, "--site", tmp_path / "site.json").stdout
        subprocess.run(["sbatch"], input=script, text=True, cwd=tmp_path, check=True)
    [(lost, *_)] = wait_for(lambda: launches(protocol))
    subprocess.run(["scancel", History(open_campaign(out)).allocations[1]["job_id"]], check=True)
    wait_for(lambda: 1 in History(open_campaign(out)).ends)
    (tmp_path / "wait").unlink()
    wait_for(lambda: not rlvram_json("status", out)["at_work"], 200)
    audit = rlvram_json("audit", out)
    assert (lost, audit["answer"]["configuration_id"]) == ("s11", "s11")
    assert (audit["answer"]["finished"], audit["answer"]["undecided"]) == (True, [])
    assert_each_ran_once(protocol, audit)
    assert len(list((out / "allocations").glob("?????.json"))) == 2 < audit["answer"]["runs"]
    labels = {row["configuration_id"]: row["label"] for row in audit["configurations"]}
    assert labels["s11"] == "within_margin"
