"""A search's open slots, spares and probes in its records, and what the audit makes of them."""

import csv
import json

import pytest
from support import simulated_jobs
from support.composed import Script, compose_campaign, compose_records
from support.composed_searches import compose_fit
from support.fake_gpu import OUT_OF_MEMORY
from support.probing_searches import write_probing_search
from support.simulated_searches import candidates, starts

from rlvram.orchestrator.allocation.admission import budget_seconds
from rlvram.orchestrator.authoring.follow_up import write_follow_up
from rlvram.orchestrator.turns import choose, search_state
from rlvram.protocols.planning.load import load_plan
from rlvram.protocols.probing.rule import next_probe
from rlvram.results.audit.recompute import audit_campaign
from rlvram.results.export.tables import export_tables
from rlvram.results.store.campaign import ensure_campaign, open_campaign
from rlvram.results.store.files import hash_run_files
from rlvram.results.store.history import History

LOST_CONNECTION = "torch.distributed.DistNetworkError: Connection reset by peer"
SIZES = [{"configuration_id": f"s{size}", "size": size} for size in (1, 2)]


def rewrite(campaign, name, **changes):
    """Change a record as only rlvram could, so that its checksum holds."""
    record = campaign.store.read(name)
    (campaign.folder / name).unlink()
    campaign.store.create(name, record | changes)


def rewrite_evidence(campaign, run, name, text):
    (campaign.folder / run / name).write_text(text)
    rewrite(campaign, f"{run}/exit.json", files=hash_run_files(campaign.folder / run))


def causes(campaign):
    return [f"{each.place} {each.cause}" for each in audit_campaign(campaign.folder).problems]


def flaky_search(folder, flakes, **search):
    """s2 is too large, and the first runs of s1 lose their connection."""
    left = [flakes]

    def script(row, seed):
        if row["configuration_id"] == "s2":
            return Script(peak_mib=40000)
        left[0] -= 1
        return Script(exit_code=1, log=LOST_CONNECTION) if left[0] >= 0 else Script()

    search = {"maximize": "size", "max_runs": 8} | search
    keys = {"design": "search", "search": search, "evaluation_seeds": [1, 2, 3]}
    return audit_campaign(compose_campaign(folder, script, configurations=SIZES, **keys))


def test_a_replaced_slot_stays_unresolved_and_does_not_spoil_its_label(tmp_path):
    audit = flaky_search(tmp_path, flakes=2)
    assert (audit.problems, audit.answer.configuration_id) == ([], "s1")
    lost = [(run["reason"], run["replaced_by"]) for run in audit.answer.unresolved_runs]
    assert lost == [("communication", 2), ("communication", 3)]
    assert len(audit.plan.claims) == len(audit.campaign.sealed_plan.claims) + 2 == len(audit.slots)
    assert [slot.state for slot in audit.slots if not slot.counts] == ["unresolved"] * 2
    assert (audit.configurations[0].label, audit.configurations[0].seeds) == ("within_margin", 3)


def test_a_third_fault_gets_no_spare_and_no_label(tmp_path):
    audit = flaky_search(tmp_path, flakes=3)
    assert [run["replaced_by"] for run in audit.answer.unresolved_runs] == [2, 3, None]
    assert (audit.answer.configuration_id, audit.configurations[0].label) == (None, "unresolved")


@pytest.mark.parametrize(
    ("first", "ended_by"),
    [
        (Script(peak_mib=40000, exit_code=1, log=LOST_CONNECTION), "exit"),
        (Script(exit_code=1, log=OUT_OF_MEMORY), "interrupt"),
    ],
)
def test_no_spare_hides_that_a_run_lacked_memory(tmp_path, first, ended_by):
    search = {"maximize": "size", "max_runs": 4, "least_seeds": 1}
    keys = {"design": "search", "search": search, "configurations": SIZES[:1], "taken": 1}
    campaign = open_campaign(compose_campaign(tmp_path, lambda *_: first, **keys))
    [run] = [slot.folder for slot in audit_campaign(campaign.folder).slots if slot.folder]
    (campaign.folder / run / "result.json").unlink()
    rewrite(campaign, f"{run}/exit.json", ended_by=ended_by)
    answer = audit_campaign(campaign.folder).answer
    assert (answer.ending, answer.standings) == ("unresolved", {"s1": "unresolved"})
    assert "cannot be the answer" in answer.notes[0]


def test_seeds_that_were_not_needed_do_not_spoil_a_label(tmp_path):
    audit = flaky_search(tmp_path, flakes=0, least_seeds=1)
    labels = [(row.label, row.seeds) for row in audit.configurations]
    assert labels == [("within_margin", 1), ("above_margin", 1)]
    assert [slot.reason for slot in audit.slots].count("not_needed") == 4


def test_a_removed_claim_of_a_killed_allocation_is_missed(tmp_path):
    campaign = flaky_search(tmp_path, flakes=0).campaign
    first = History(campaign).choices[1]["claim"]
    (campaign.folder / "allocations/00001.end.json").unlink()
    (campaign.folder / f"claims/{first:05d}").rename(tmp_path / "removed")
    assert f"claims/{first:05d}/claim.json is missing." in causes(campaign)
    assert first in search_state(campaign).taken_claims


@pytest.fixture
def probed(tmp_path):
    """A campaign whose first start-up has probed by the rule, and that start-up's folder."""
    protocol = write_probing_search(tmp_path, keys={"device_capacity_mib": 81559})
    document = json.loads(protocol.read_text()) | {"memory_margin_limit_mib": 77481}
    protocol.write_text(json.dumps(document))
    campaign = ensure_campaign(tmp_path / "out", load_plan(protocol), False)
    choice = choose(search_state(campaign), None)
    job = simulated_jobs.Job(0, simulated_jobs.CAUTIOUS)
    start_up = simulated_jobs.StartUp(job, job.own | choice["settings"], 0)
    described, results = start_up.described(), []
    lines = [{"event": "job", **described}]
    while probe := next_probe(choice["probe_orders"], described, results):
        results.append(start_up.probe(probe))
        lines += [{"event": "started", **probe}, {"event": "done", **results[-1]}]
    script = Script(files={"probes.jsonl": [*lines, {"event": "ended"}]})
    compose_records(protocol, campaign.folder, lambda *_: script, taken=1)
    return campaign, f"claims/{choice['claim']:05d}/run-1"


def test_a_probing_slot_is_open_gives_no_label_and_exports_its_probes(probed, tmp_path):
    campaign, run = probed
    audit = audit_campaign(campaign.folder)
    slot, answer = audit.slots[-1], audit.answer
    assert (audit.problems, answer.unresolved_runs, answer.finished) == ([], [], False)
    assert (slot.folder, slot.state, slot.reason, slot.counts) == (
        run,
        "unresolved",
        "probed",
        False,
    )
    own, row = (audit.plan.configurations[name].settings() for name in ("own", "probe1"))
    assert row == own | answer.choices[0]["settings"] != own
    export_tables(campaign.folder, tmp_path / "tables")
    rows = list(csv.DictReader((tmp_path / "tables/probes.csv").read_text().splitlines()))
    assert [row["stage"] for row in rows] == [probe["stage"] for probe in answer.probes] != []


def after_its_first_proof(folder, proof, **search):
    job = simulated_jobs.Job(3, simulated_jobs.CAUTIOUS)
    job.noise, job.half_speed_tokens = 0.01, dict.fromkeys(simulated_jobs.STAGES, 6000)
    search |= {"probes": {"starts": starts(job)}, "rows": candidates(job)[:2]}
    return compose_fit(folder, job, 2, lambda does, n: proof(does) if n == 2 else does, **search)


def test_advice_has_no_label_until_it_has_passed_the_seeds_that_were_asked_for(tmp_path):
    audit = audit_campaign(after_its_first_proof(tmp_path, lambda does: does, least_seeds=2))
    row = audit.configurations[-1]
    assert (row.configuration_id, row.label, row.peak_mib) == ("advice1", "unresolved", None)
    assert (row.seeds, row.completed_seeds) == (2, 1)


def test_a_follow_up_runs_advice_whose_proof_was_lost(tmp_path):
    lost = Script(exit_code=1, log=LOST_CONNECTION)
    folder = after_its_first_proof(tmp_path, lambda _: lost, spare_runs=0)
    follow_up = write_follow_up(folder, tmp_path / "again.json")
    [row], advice = follow_up.plan.configurations.values(), follow_up.parent.answer.choices[1]
    assert advice["settings"].items() <= row.settings().items()


def test_a_reader_that_opened_the_campaign_earlier_sees_later_choices(probed):
    campaign, _ = probed
    reader = open_campaign(campaign.folder)
    snapshot = History(reader)
    before = len(snapshot.plan.claims)
    choice = choose(search_state(campaign), None)
    assert (
        reader.plan.claims[choice["claim"]].runs[0].configuration_id == choice["configuration_id"]
    )
    assert len(snapshot.plan.claims) == before == len(reader.plan.claims) - 1


def test_the_audit_names_a_probe_that_the_rule_would_not_have_made(probed):
    campaign, run = probed
    lines = (campaign.folder / run / "probes.jsonl").read_text().splitlines(keepends=True)
    forged = json.dumps(json.loads(lines[4]) | {"settings": {"actor_micro_batch": 999}}) + "\n"
    rewrite_evidence(campaign, run, "probes.jsonl", "".join([*lines[:4], forged, *lines[5:]]))
    [cause] = causes(campaign)
    assert '{"actor_micro_batch": 999}' in cause
    assert "as probe 2, but the rule would have chosen" in cause
    rewrite_evidence(campaign, run, "probes.jsonl", "".join([*lines[:3], lines[-1]]))
    assert "has none as probe 2" in causes(campaign)[0]


def test_the_audit_names_a_choice_that_rests_on_other_probes(probed):
    campaign, _ = probed
    previous = choose(search_state(campaign), None)["previous"]
    assert causes(campaign) == []
    previous["probes"]["results"][0]["peak_mib"] = 1
    rewrite(campaign, "choices/00002.json", previous=previous)
    assert "choices/00002.json rests on probes of probe1" in causes(campaign)[0]


def test_the_audit_names_other_orders_and_other_settings(probed):
    campaign, run = probed
    choice = campaign.store.read("choices/00001.json")
    orders = json.dumps(choice["probe_orders"] | {"limit_mib": 10**6})
    rewrite_evidence(campaign, run, "probe-orders.json", orders)
    assert "does not hold the orders of choices/00001.json" in causes(campaign)[0]
    row = campaign.plan.configurations["probe1"].model_dump() | {"actor_micro_batch": 999}
    rewrite_evidence(campaign, run, "config.json", json.dumps(row))
    assert causes(campaign) == [f"{run} differs from choices/00001.json in actor_micro_batch."]
    rewrite(
        campaign, "choices/00001.json", settings=choice["settings"] | {"actor_micro_batch": 999}
    )
    assert "the rule would have given it other settings" in causes(campaign)[0]


def test_a_choice_left_by_a_dead_allocation_gets_the_time_of_the_next(tmp_path):
    campaign = ensure_campaign(tmp_path / "out", load_plan(write_probing_search(tmp_path)), False)
    fresh = {left: search_state(campaign).next_choice(left) for left in (1000, 3000, 7000)}
    assert len({choice["probe_orders"]["seconds"] for choice in fresh.values()}) == 3
    assert choose(search_state(campaign), 3000) == fresh[3000]
    for left, choice in fresh.items():
        assert choose(search_state(campaign), left) == fresh[3000]
        assert search_state(campaign).probe_orders(1, left) == choice["probe_orders"]


@pytest.mark.parametrize("seconds_later", [1000, 86400])  # at first it may seem to run
def test_a_killed_search_is_not_charged_its_whole_time_limit(probed, monkeypatch, seconds_later):
    campaign, run = probed
    (campaign.folder / "allocations/00001.end.json").unlink()
    written_at = max(path.stat().st_mtime for path in (campaign.folder / run).parent.rglob("*"))
    rewrite(campaign, "allocations/00001.json", started_at=written_at - 600)
    monkeypatch.setattr("time.time", lambda: written_at + seconds_later)
    assert 1000 * 3600 - budget_seconds(campaign) == pytest.approx(600 + 2 * 180 + 20, abs=1)


def test_a_run_that_the_deadline_cut_off_is_not_its_candidates_timeout(tmp_path):
    search = {"maximize": "size", "max_runs": 4, "one_allocation": True}
    keys = {"design": "search", "search": search, "configurations": SIZES, "taken": 1}
    campaign = open_campaign(compose_campaign(tmp_path, **keys))
    [run] = [slot.folder for slot in audit_campaign(campaign.folder).slots if slot.folder]
    (campaign.folder / run / "result.json").unlink()
    rewrite(campaign, f"{run}/exit.json", ended_by="timeout")
    assert audit_campaign(campaign.folder).answer.unresolved_runs[0]["reason"] == "timeout"
    rewrite(campaign, f"{run}/launch.json", deadline="no_time_left")
    rewrite(campaign, f"{run}/exit.json", files=hash_run_files(campaign.folder / run))
    answer = audit_campaign(campaign.folder).answer
    assert (answer.unresolved_runs[0]["reason"], answer.finished) == ("no_time_left", False)
    assert search_state(campaign).next_choice(None)["replaces"] == 1
