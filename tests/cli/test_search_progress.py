"""What a user sees while a search runs. Its records are composed, and its job is simulated."""

import json
import re
import sys
import time

import pytest
from click.testing import CliRunner
from support import simulated_jobs as jobs
from support.composed_searches import compose_fit

from rlvram.cli.main import rlvram
from rlvram.cli.progress import progress_line, show_progress
from rlvram.orchestrator.campaign.status import StatusReader
from rlvram.orchestrator.queue_state import Activity
from rlvram.results.store import records
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.liveness import identify


class RunningSearch:
    """A composed search whose last run is put back to its start, in a job that began 10 min ago."""

    def __init__(self, folder, runs):
        self.campaign = open_campaign(
            compose_fit(folder, jobs.Job(1, jobs.CAUTIOUS), runs, max_runs=2)
        )
        store, name = self.campaign.store, f"{records.ALLOCATIONS}/{runs:05d}.json"
        allocation = store.read(name) | {"process": identify(), "started_at": time.time() - 600}
        self.run = store.root / records.run_folder(allocation["claim"], 0)
        (store.root / name).unlink()
        store.create(name, allocation)
        later = [path for path in self.run.iterdir() if path.name != records.LAUNCH]
        later.append(store.root / name.replace(".json", ".end.json"))
        self.last = None
        self.later = {path: path.read_bytes() for path in later}
        for path in later:
            path.unlink()

    def append(self, name, **line):
        with (self.run / name).open("a") as file:
            print(json.dumps(line), file=file)

    def end(self):
        for path, content in self.later.items():
            path.write_bytes(content)

    def status(self):
        self.last = StatusReader(self.campaign).read(Activity(), self.last)
        return self.last


def test_a_log_gets_each_kind_of_probe_once_however_often_it_is_timed(tmp_path, capsys):
    search = RunningSearch(tmp_path, 1)
    probes = list(map(json.loads, search.later[search.run / records.PROBES].splitlines()))

    earlier = []

    def looks():
        yield from (search.status(), search.status())
        search.append(records.EVENTS, stage="rollout")
        yield search.status()
        for line in probes[:2]:
            search.append(records.PROBES, **line)
        assert re.search(
            "probing: the actor's update at .*, worst case", progress_line(search.status())
        )
        for line in probes[2:30]:
            search.append(records.PROBES, **line)
        summary = search.last.summary
        yield from (search.status(), search.status())
        assert search.last.summary is summary  # it is not worked out again during a run
        earlier.append(capsys.readouterr().err)
        assert "the actor's update" in earlier[0]
        search.end()
        yield from (search.status(), search.status())

    show_progress(looks(), set())
    lines = (earlier[0] + capsys.readouterr().err).splitlines()
    assert lines[0] == "Run 1 of at most 2, a start-up that probes"
    assert re.fullmatch(r"  starting the trainer \(1\d min used, 1 h \d\d min left\)", lines[1])
    assert lines[2].startswith("  generating a real batch (")
    assert lines[3].endswith(
        f"worst case: {probes[2]['peak_mib']:,} MiB, {probes[2]['seconds']:.3g} s"
    )
    done = [line for line in probes if line["event"] == "done"]
    checks = sum(line["batch"] == "uneven" for line in done)
    assert lines[-1].startswith(f"  ended: {len(done) - checks} probes, {checks} gradient check")
    assert lines[-1].endswith("(simulated)")
    kinds = {json.dumps([each[key] for key in ("stage", "settings", "batch")]) for each in done}
    assert len(set(lines)) == len(lines) <= len(kinds) + 4 < len(done)
    assert len(lines) > len(kinds) / 2


@pytest.mark.lengthy
def test_status_follows_a_proof_through_its_stages(tmp_path):
    search = RunningSearch(tmp_path, 2)
    (search.run / records.EVENTS).write_bytes(b'[]\n\xff\n{"stage": 7, "step": "x"}\n')
    for name, line, doing in [
        (records.EVENTS, {"stage": "weight_sync"}, "starting the trainer"),
        (records.EVENTS, {"stage": "rollout"}, "step 1 of 2: generation"),
        (records.METRICS, {"step": 1, "data": {}}, "step 2 of 2: generation"),
        (records.EVENTS, {"stage": "actor_update"}, "step 2 of 2: the actor's update"),
        (
            records.PROOF,
            {"event": "started", "stage": "actor_logprob"},
            "the worst-case batch: the old log-probs",
        ),
        (records.PROOF, {"event": "started", "stage": "checkpoint"}, "a save"),
        (records.PROOF, {"event": "started", "stage": "validation"}, "a validation"),
    ]:
        search.append(name, **line)
        assert search.status().as_json()["progress"]["doing"] == doing
    shown = " ".join(
        CliRunner().invoke(rlvram, ["status", str(search.campaign.folder)]).stdout.split()
    )
    assert re.match(
        r"Run 2 of at most 2, the proof of \w+, seed 1: a validation \(1\d min used", shown
    )
    assert "No answer yet. What to do: The search is still running." in shown
    search.end()
    assert search.status().as_json()["progress"] is None
    assert progress_line(search.status()) == "The search has ended"


def test_on_a_terminal_the_bar_is_wiped_before_a_line_is_added(tmp_path, capsys, monkeypatch):
    search = RunningSearch(tmp_path, 1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")

    def looks():
        yield search.status()
        search.append(records.EVENTS, stage="rollout")
        yield search.status()

    show_progress(looks(), set())
    shown = capsys.readouterr().err
    assert "left; starting the trainer" in shown
    assert "\r\x1b[2K  generating a real batch (" in shown
