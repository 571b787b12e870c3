"""The campaign in tests/data must open in every later version. Never write it anew."""

import json
import math
import shutil
from pathlib import Path

import pytest
from support.campaigns import outcomes, rlvram, rlvram_json

from rlvram import InputError
from rlvram.protocols.hashing import sha256_of_file
from rlvram.results.audit.recompute import audit_campaign
from rlvram.results.run.outcome import RULE_VERSION
from rlvram.results.store.campaign import BrokenCampaignError, open_campaign
from rlvram.results.store.files import Store
from rlvram.results.store.history import History

FORMAT_1 = Path(__file__).parents[1] / "data" / "campaign-format-1"
FILES = sorted(str(p.relative_to(FORMAT_1)) for p in FORMAT_1.rglob("*") if p.is_file())
LABELS = {
    "gpu1-mb8": ("above_margin", 39992),
    "gpu1-mb16": ("memory_failure", None),
    "gpu2-mb8": ("within_margin", 30492),
    "gpu2-mb16": ("unresolved", None),
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "moved to a laptop")


def run_of(configuration_id, seed=1):
    slots = audit_campaign(FORMAT_1).slots
    return next(s.folder for s in slots if (s.configuration_id, s.seed) == (configuration_id, seed))


def named(folder):
    try:
        return {problem.place for problem in audit_campaign(folder).problems}
    except BrokenCampaignError as error:
        return {problem.place for problem in error.problems}


def forge(folder, name, **changes):
    """Edit a record as someone would who knows how its checksum is made."""
    store = Store(folder) if name == "campaign.json" else open_campaign(folder).store
    record = store.read(name)
    (folder / name).unlink()
    store.create(name, record | changes)


def test_format_1_opens_whole(folder):
    audit = rlvram_json("audit", folder)
    assert (audit["ok"], audit["problems"], len(audit["slots"])) == (True, [], 8)
    assert {
        c["configuration_id"]: (c["label"], c["peak_mib"]) for c in audit["configurations"]
    } == LABELS
    assert [stop["action"] for stop in audit["stops"]] == ["stop", "lift"]
    assert outcomes(rlvram_json("status", folder)) == outcomes(audit)
    assert len(rlvram_json("plan", folder / "protocol.json")["claims"]) == 4


def test_failed_runs_give_partial_peaks_only(folder):
    slots = [slot for slot in audit_campaign(folder).slots if slot.reason != "completed"]
    assert sorted((s.reason, s.peak_mib, s.partial_peak_mib) for s in slots) == [
        ("gpu_memory", None, 40960),
        ("gpu_memory", None, 40960),
        ("unclean_exit", None, 33492),
    ]


def test_the_three_costs_count_failed_work(folder):
    audit = audit_campaign(folder)
    jobs = json.loads((folder / "accounting/00001.json").read_text())["jobs"]
    costs, slots = audit.costs, audit.slots
    assert costs.task_gpu_seconds == pytest.approx(sum(s.gpu_count * s.seconds for s in slots))
    assert costs.invocation_gpu_seconds == pytest.approx(2 * sum(s.seconds for s in slots))
    assert costs.allocation_gpu_seconds == 2 * sum(job["elapsed_seconds"] for job in jobs)
    assert costs.queue_wait_seconds == sum(job["started_at"] - job["submitted_at"] for job in jobs)


def test_without_accounting_the_allocation_cost_is_unknown(folder):
    shutil.rmtree(folder / "accounting")
    costs = audit_campaign(folder).costs
    assert (costs.allocation_gpu_seconds, costs.queue_wait_seconds) == (None, None)
    assert costs.at_least["allocation_gpu_seconds"] > costs.invocation_gpu_seconds > 0


@pytest.mark.parametrize("finished", [True, False])
def test_a_task_that_sacct_first_listed_under_its_arrays_id_is_billed_once(folder, finished):
    costs, store = audit_campaign(folder).costs, open_campaign(folder).store
    jobs = list(History(open_campaign(folder)).accounts.values())
    bare = jobs[-1] | {"job_id": jobs[-1]["job_id"].partition("_")[0]}
    bare |= {} if finished else {"state": "PENDING", "elapsed_seconds": 0}
    shutil.rmtree(folder / "accounting")
    for snapshot in [bare], jobs:
        store.append("accounting", {"saved_at": 0, "jobs": snapshot})
    assert audit_campaign(folder).costs == costs


def test_approvals_and_differences_count_only_what_is_known(folder):
    audit = audit_campaign(folder).as_json()
    assert audit["predictions"]["guess"] == {
        "useful_approvals": 1,
        "failing_approvals": 1,
        "above_margin_approvals": 1,
        "unscored_approvals": 1,
        "correct": 1,
        "scored": 3,
        "peak_mae_mib": (1490 + 10) / 2,
        "peak_count": 2,
        "retrospective": [],
    }
    pairs = [
        (p["smaller"], p["larger"], p["peak_difference_mib"]) for p in audit["paired_differences"]
    ]
    assert pairs == [("gpu1-mb8", "gpu2-mb8", -9500)] * 2


def test_any_edited_file_is_named(folder):
    for name in FILES:
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content.replace(b"1", b"2", 1) if b"1" in content else b"x")
        assert name in named(folder)
        (folder / name).write_bytes(content)
    assert not named(folder)


def test_any_missing_file_is_named(folder):
    # A crash can also leave these unwritten, and no label depends on them.
    unvouched = ("stops/00002.json", "accounting/00001.json")
    for name in (name for name in FILES if not name.endswith(unvouched)):
        (folder / name).rename(folder.parent / "aside")
        assert name in named(folder)
        (folder.parent / "aside").rename(folder / name)


@pytest.mark.parametrize(
    "name",
    [
        "claims/00000/run-1/notes.txt",
        "claims/00000/run-1/deep/trace.csv",
        "claims/00000/run-3",
        "claims/00004",
        "allocations/copy.json",
        "allocations/00009.json",
        "allocations/00009.end.pending",
        "stops/00001.json.bak",
    ],
)
def test_an_extra_file_is_named(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("{}")
    assert name in named(folder)


def test_a_saved_report_and_a_laptops_litter_break_nothing(folder):
    for name in ("report.html", ".DS_Store", "claims/.DS_Store", "claims/00000/run-1/._log.txt"):
        (folder / name).write_text("x")
    audit = audit_campaign(folder)
    assert (audit.ok, audit.notes) == (True, ["report.html is no record."])


@pytest.mark.parametrize("part", ["", "/trace.csv", "/exit.json"])
def test_swapped_evidence_is_named_and_gives_no_label(folder, part):
    one, other = (folder / f"{run_of(name)}{part}" for name in ("gpu1-mb8", "gpu2-mb8"))
    one.rename(folder.parent / "aside")
    other.rename(one)
    (folder.parent / "aside").rename(other)
    audit = audit_campaign(folder)
    assert {p.place.rpartition("/")[0] for p in audit.problems} == {
        run_of("gpu1-mb8"),
        run_of("gpu2-mb8"),
    }
    assert [c.label for c in audit.configurations if "mb8" in c.configuration_id] == [
        "unresolved"
    ] * 2


def test_a_lowered_peak_is_not_believed(folder):
    trace = folder / run_of("gpu1-mb8") / "trace.csv"
    trace.write_text(trace.read_text().replace("39991", "29991"))
    audit = rlvram_json("audit", folder, exit_code=1)
    [slot] = [slot for slot in audit["slots"] if slot["folder"] == run_of("gpu1-mb8")]
    assert (slot["state"], slot["reason"], slot["peak_mib"]) == (
        "unresolved",
        "evidence_changed",
        None,
    )


def test_a_forged_label_loses_to_the_evidence(folder):
    result = f"{run_of('gpu1-mb8')}/result.json"
    forge(folder, result, state="within_margin")
    audit = audit_campaign(folder)  # as one that an earlier rule gave, it is corrected
    assert [slot.state for slot in audit.slots if slot.stored_state] == ["above_margin"]
    forge(folder, result, rule_version=RULE_VERSION)
    audit = audit_campaign(folder)
    assert [problem.place for problem in audit.problems] == [result]
    assert "the evidence gives above_margin" in audit.problems[0].cause
    assert {c.configuration_id: (c.label, c.peak_mib) for c in audit.configurations} == LABELS


def test_a_changed_protocol_fails_the_audit_without_labels(folder):
    protocol = folder / "protocol.json"
    protocol.write_text(protocol.read_text().replace("38912", "40000"))
    audit = rlvram_json("audit", folder, exit_code=1)
    assert (audit["ok"], audit["problems"][0]["place"], audit["slots"]) == (
        False,
        "protocol.json",
        [],
    )


@pytest.mark.parametrize(
    ("name", "key", "old", "new", "place"),
    [
        ("plan.json", "plan_sha256", '"seed": 1', '"seed": 7', "plan.json"),
        ("protocol.json", "protocol_sha256", "38502", "39992", "prediction_seal_sha256"),
        (
            "protocol.json",
            "protocol_sha256",
            'allocations": 2',
            'allocations": 1',
            "resource_cap.max_concurrent_allocations",
        ),
        (
            "protocol.json",
            "protocol_sha256",
            'gpu_hours": 1.0',
            'gpu_hours": 0.001',
            "resource_cap.maximum_reserved_gpu_hours",
        ),
    ],
)
def test_promises_are_checked_even_where_the_hashes_agree(folder, name, key, old, new, place):
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    forge(folder, "campaign.json", **{key: sha256_of_file(folder / name)})
    assert place in named(folder)


def test_a_cap_that_is_used_to_the_second_is_kept_however_it_was_rounded(folder):
    hours = math.nextafter(audit_campaign(folder).costs.allocation_gpu_seconds / 3600, 0)
    protocol = folder / "protocol.json"
    protocol.write_text(protocol.read_text().replace('gpu_hours": 1.0', f'gpu_hours": {hours}'))
    forge(folder, "campaign.json", protocol_sha256=sha256_of_file(protocol))
    assert "resource_cap.maximum_reserved_gpu_hours" not in named(folder)


def test_a_claim_that_was_run_twice_gives_no_label(folder):
    store = open_campaign(folder).store
    first = store.read("claims/00000/claim.json")["allocation"]
    again = store.append("allocations", store.read(f"allocations/{first:05d}.json"))
    forge(folder, "claims/00000/claim.json", allocation=again)
    audit = audit_campaign(folder)
    assert "claims/00000" in {problem.place for problem in audit.problems}
    assert [slot.reason for slot in audit.slots if slot.claim == 0] == ["ran_twice"] * 2


def test_a_removed_claim_does_not_pass_for_one_never_started(folder):
    shutil.rmtree(folder / "claims/00001")
    audit = audit_campaign(folder)
    assert not audit.ok
    assert [slot.reason for slot in audit.slots if slot.claim == 1] == ["evidence_changed"] * 2


def test_a_later_format_is_refused_with_the_fix(folder):
    forge(folder, "campaign.json", format_version=2)
    with pytest.raises(InputError, match="upgrade rlvram"):
        audit_campaign(folder)


@pytest.mark.parametrize("command", ["audit", "status"])
def test_a_folder_that_is_no_campaign_is_bad_input(tmp_path, command):
    assert "is not a campaign" in rlvram(command, tmp_path, exit_code=2).stderr


def test_the_audit_reads_each_record_once(monkeypatch):
    found, read = [], Store.read

    def counting(store, name):
        if record := read(store, name):
            found.append(name)
        return record

    monkeypatch.setattr(Store, "read", counting)
    assert audit_campaign(FORMAT_1).ok
    assert len(found) == len(set(found)) > 20
