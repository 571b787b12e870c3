"""`report` and `export` take what they need from the audit's one reading of each trace."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from support.composed import Script, compose_campaign, write_run
from support.fake_gpu import OUT_OF_MEMORY
from support.reports import page_of

from rlvram.results.audit.kept_evidence import KeptEvidence
from rlvram.results.export.tables import export_tables
from rlvram.results.run import evidence
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.files import Store


def failing_on_seed_2(row, seed):
    return Script(steps=3, exit_code=1, log=OUT_OF_MEMORY) if seed == 2 else Script(steps=3)


def as_a_measure(campaign):
    launch = open_campaign(campaign).store.read("claims/00000/run-1/launch.json")
    store = Store(campaign.with_name("measured"))
    store.create("run/launch.json", launch | {"configuration_id": None})
    write_run(store, "run", Script(steps=3), gpus=1)
    return store.root


@pytest.mark.parametrize("is_measure", [False, True])
@pytest.mark.parametrize("command", ["report", "export"])
def test_each_trace_is_read_once(tmp_path, monkeypatch, command, is_measure):
    folder = compose_campaign(tmp_path, failing_on_seed_2, evaluation_seeds=[1, 2])
    folder = as_a_measure(folder) if is_measure else folder
    reads, read_trace = Counter(), evidence.read_trace

    def counting(path, *arguments):
        reads[path] += 1
        return read_trace(path, *arguments)

    monkeypatch.setattr(evidence, "read_trace", counting)
    if command == "report":
        assert "Memory over time of" in page_of(folder, tmp_path)
    else:
        export_tables(folder, tmp_path / "tables")
        assert ",250.0," in (tmp_path / "tables/steps.csv").read_text()  # a step's mean power
    assert reads == dict.fromkeys(folder.rglob("trace.csv"), 1)


def test_what_is_kept_of_many_runs_does_not_stay_in_memory():
    kept = KeptEvidence(lambda seed: np.random.default_rng(seed).bytes(2**17))
    kept.add("first", 0)
    tracemalloc.start()
    for seed in range(100):
        kept.add(f"run-{seed}", seed)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100 * 2**17 / 4
    assert kept["run-0"] == kept["first"] != kept["run-99"]
