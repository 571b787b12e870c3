"""No decision rests on a "no such file" that NFS has cached."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.campaigns import write_protocol
from support.composed import Script, compose_records

from rlvram.results.audit.recompute import audit_campaign
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.history import record_stop

RELEASE = Path(__file__).parents[1] / "data/release-d9ab4f6"
NODE = """
import os, sys
from pathlib import Path
from rlvram.orchestrator.campaign.status import StatusReader
from rlvram.results.audit.audited_folder import open_audited
from rlvram.results.run.evidence import read_evidence
from rlvram.results.run.result import run_result
from rlvram.results.store import two_part
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.files import Store
from rlvram.results.store.history import History

for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except Exception as error:
        print("raised", repr(error), flush=True)
"""


@pytest.fixture(scope="module")
def ask(cached_misses):
    """What an expression gives on a node that has cached these paths as absent."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | cached_misses.variables
    with subprocess.Popen([sys.executable, "-c", NODE], env=env, **pipes) as node:

        def ask(expression, *hidden):
            cached_misses.hide(*hidden)
            print(expression, file=node.stdin, flush=True)
            return node.stdout.readline().strip()

        yield ask


@pytest.fixture
def release(tmp_path):
    folder = shutil.copytree(RELEASE, tmp_path / "release")
    record_stop(open_campaign(folder / "campaign"), "stop", "enough")
    return folder


def test_the_stand_in_hides_a_name_until_its_folder_is_listed(ask, tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    look = f"os.path.exists('{tmp_path}/a/b')"
    assert (
        ask(f"{look}, os.listdir('{tmp_path}'), {look}", tmp_path / "a") == "(False, ['a'], True)"
    )


@pytest.mark.parametrize(
    ("name", "question"),
    [
        ("campaign", "[(a.problems, a.slots) for a in [open_audited({})]]"),
        ("measured", "[(a.problems, a.slots) for a in [open_audited({})]]"),
        ("campaign", "StatusReader(open_campaign({})).read().as_json()"),
        ("campaign", "History(open_campaign({})).stop"),
        ("campaign", "open_campaign({}).store.exists('claims/00001/claim.json')"),
        ("campaign", "run_result(read_evidence(open_campaign({}).store, 'claims/00002/run-1'))"),
    ],
    ids=["audit", "measure", "status", "stop", "claim", "evidence"],
)
def test_no_cached_miss_changes_an_answer(ask, release, name, question):
    folder = release / name
    question, paths = question.format(repr(str(folder))), [release, folder, *folder.rglob("*")]
    truth = ask(question)
    assert not truth.startswith(("raised", "None", "False"))
    assert [path for path in paths if ask(question, path) != truth] == []
    assert ask(question, *paths) == truth


@pytest.mark.parametrize(
    ("write", "answer"),
    [
        ("{}.create('claims/00001/claim.json', {{'by': 2}})", "False"),
        ("{}.create('claims/00001/run-2/launch.json', {{'by': 2}})", "True"),
        ("{}.append('stops', {{'by': 2}})", "2"),
        ("two_part.begin({}, 'allocations', 9, {{'by': 2}})", "True"),
    ],
)
def test_writing_into_a_folder_that_another_node_made(ask, release, write, answer):
    folder = release / "campaign"
    assert ask(write.format(f"Store(Path('{folder}'))"), *folder.rglob("*")) == answer


def test_an_audit_does_not_list_a_large_folder_for_each_claim(tmp_path, monkeypatch):
    protocol = write_protocol(tmp_path, evaluation_seeds=list(range(40)))
    folder = compose_records(protocol, tmp_path / "campaign", lambda *_: Script(9), taken=20)
    listed = []
    for name in ("listdir", "scandir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, real=real: listed.append(path) or real(path))
    assert audit_campaign(folder).problems == []
    assert sum(Path(path).name in ("claims", "allocations") for path in listed) < 20
