"""rlvram's own variables: all are declared, and a trainer gets only the user's and its run's."""

import json
import re
from pathlib import Path

import pytest
from support.campaigns import RLVRAM
from support.study import FITS

from rlvram.launch.environment import PAYLOAD, process_environment
from rlvram.launch.trainer import Invocation
from rlvram.protocols.errors import InputError
from rlvram.protocols.variables import JOB_VARIABLES, RUN_VARIABLES, USER_VARIABLES
from rlvram.slurm.job_environment import own_script
from rlvram.slurm.site import Site

ROOT = Path(__file__).parents[1]
FOLDERS = (
    "cli",
    "orchestrator",
    "launch",
    "slurm",
    "estimate",
    "results",
    "frameworks",
    "shell",
    "monitors",
    "protocols",
)
DECLARATION = ROOT / "protocols/variables.py"
NAME = re.compile(rb"RLVRAM_[A-Z0-9_{$]*")  # with the start of a part that is filled in later
# Words that a trial prints for a skipped command, click's switch for completion, and the prefix.
NOT_OUR_VARIABLES = {"RLVRAM_SKIPPED", "RLVRAM_SKIPPED_", "RLVRAM_COMPLETE", "RLVRAM_"}
OF_ANY_RUN = {"RLVRAM_CONFIG", "RLVRAM_SEED", "RLVRAM_EVENTS", "RLVRAM_GPU_UUIDS"}
STARTUP = str(PAYLOAD / "startup")
# A trainer that loads the verl hook, and keeps its variables.
KEEPS_VARIABLES = f"""
sys.path.append({str(PAYLOAD)!r})
import rlvram_verl_hook
Path(f"variables-{{seed}}.json").write_text(json.dumps(dict(os.environ)))
"""


def names_in(*folders):
    files = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    texts = (
        path.read_bytes()
        for path in files
        if path.is_file() and path.suffix != ".pyc" and path != DECLARATION
    )
    return {name.decode() for text in texts for name in NAME.findall(text)} - NOT_OUR_VARIABLES


def own_names(environment):
    return {name for name in environment if name.startswith("RLVRAM_") and "_TESTS_" not in name}


def test_the_source_uses_exactly_the_declared_names_and_each_has_one_owner():
    declared = [*USER_VARIABLES, *JOB_VARIABLES, *RUN_VARIABLES]
    assert sorted(names_in(*FOLDERS)) == sorted(declared)


def test_a_jobs_script_sets_no_name_that_a_trainer_reads():
    assert not names_in("launch") & JOB_VARIABLES.keys()
    scripts = (path.read_text() for path in (ROOT / "slurm").glob("*.*"))
    exported = {name for text in scripts for name in re.findall(r"(RLVRAM_\w+)=", text)}
    assert "RLVRAM_JOB_SCRIPT" in exported
    assert exported <= JOB_VARIABLES.keys()


def test_a_queued_script_finds_itself(monkeypatch):
    monkeypatch.setenv("RLVRAM_JOB_SCRIPT", "/spool/slurm_script")
    assert own_script() == ["/spool/slurm_script"]


@pytest.mark.parametrize(
    ("inherited", "kept"),
    [(STARTUP, None), (f"{STARTUP}:", None), (f"{STARTUP}:/mine::/more", "/mine::/more")],
)
def test_the_watch_of_an_outer_measure_stays_out_of_a_trainer(inherited, kept, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", inherited)
    assert process_environment(Site(), Invocation([], {}, ROOT)).get("PYTHONPATH") == kept


def test_no_trainer_starts_inside_a_trial_where_it_would_lose_the_trials_settings(
    tmp_path, monkeypatch
):
    (tmp_path / "gate").mkdir()
    monkeypatch.setenv("RLVRAM_SCRATCH", str(tmp_path))
    with pytest.raises(InputError, match="was started in a trial"):
        process_environment(Site(), Invocation([], {}, ROOT))


@pytest.mark.nvml
def test_under_measure_a_campaign_keeps_the_users_site_and_nothing_else(study):
    study.write(KEEPS_VARIABLES)
    study.variables |= dict.fromkeys([*JOB_VARIABLES, *RUN_VARIABLES], "outer")
    study.variables["RLVRAM_SITE"] = str(study.write_site(environment={"FROM_THE_SITE": "yes"}))
    job = [*RLVRAM, "claim", study.protocol, "0", "--out", study.out]
    study.rlvram("measure", "--device=host", "--", "sh", "-c", 'env >job.txt; "$@"', "sh", *job)
    study.check(FITS)
    assert "=outer" not in (study.folder / "job.txt").read_text()
    seen = json.loads((study.folder / "variables-1.json").read_text())
    assert own_names(seen) == {*OF_ANY_RUN, "RLVRAM_SITE"}
    assert seen["FROM_THE_SITE"] == "yes"
    assert STARTUP not in seen.get("PYTHONPATH", "")


@pytest.mark.slurm
@pytest.mark.xdist_group("slurm-3")
def test_the_hook_loads_in_every_array_of_a_chain(study, slurm):
    study.write(KEEPS_VARIABLES, evaluation_seeds=[1, 2])
    study.submit("script", "--site", study.write_site(max_array_size=1, setup="true"))
    slurm.wait_until_empty()
    study.check(FITS, FITS)
    assert study.record("submissions/00002.json")["follows"] == 1
    for seed in 1, 2:
        seen = json.loads((study.folder / f"variables-{seed}.json").read_text())
        assert own_names(seen) == OF_ANY_RUN
