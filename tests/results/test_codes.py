"""Codes, not sentences, identify a diagnosis."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.campaigns import rlvram_json, write_protocol
from support.changed_copy import changed_copy

import rlvram as api
from rlvram.results.logs.advice import ADVICE
from rlvram.results.logs.rules import RULES
from rlvram.results.logs.scanner import scan
from rlvram.results.run.outcome import cache_was_too_small

TESTS = Path(__file__).parents[1]
NO_CACHE = "ValueError: No available memory for the cache blocks."
UNSCHEDULABLE = "(autoscaler +6s) Error: No available node types can fulfill resource request {}"
REWORDED = [
    ("results/logs/gpu_memory.py", "The rollout engine's share of the GPU is too", "It is too"),
    (
        "results/logs/advice.py",
        "    return advice.format_map(",
        '    return "New. " + str.format_map(advice, ',
    ),
]


def test_the_manual_lists_every_code():
    manual = (TESTS.parent / "docs/failures.md").read_text()
    table = manual.partition("\n## Codes")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| `(\w+)` \|(.*)", table)
    listed = {(kind, code) for kind, row in rows for code in (kind, *re.findall(r"`(\w+)`", row))}
    assert {(rule.kind, rule.code) for rule in RULES} <= listed
    of_endings = {"killed", "hung", "perhaps_hung", "survived", "configuration"}
    assert {code for _, code in listed} == ADVICE.keys() | of_endings


@pytest.mark.parametrize(
    ("log", "exit_code", "timed_out", "kind", "code"),
    [
        (NO_CACHE, 1, False, "gpu_memory", "cache_too_small"),
        (NO_CACHE, -15, True, "timeout", "hung"),
        (UNSCHEDULABLE, 124, False, "configuration", "ray_resources"),
        (f"{NO_CACHE}\nstep:1 - a:1\nstep:2 - a:1", 0, False, "none", "survived"),
        ("No available shared memory broadcast block found", 124, False, "timeout", "perhaps_hung"),
        ("", 137, False, "unknown", "killed"),
        ("", 124, False, "timeout", "timeout"),
    ],
)
def test_a_code_goes_with_its_kind(log, exit_code, timed_out, kind, code):
    found = scan([log.encode()]).diagnosis(exit_code, timed_out=timed_out)
    assert (found.kind, found.code) == (kind, code)


def test_a_released_diagnosis_is_read_without_a_code():
    released = "The rollout engine's share of the GPU is too small for its cache. Raise it."
    assert cache_was_too_small({"advice": released})
    assert not cache_was_too_small({"advice": "Lower actor_micro_batch."})
    assert not cache_was_too_small({"advice": released, "code": "gpu_memory"})


@pytest.mark.nvml
def test_reworded_advice_fails_no_audit(tmp_path, nvml):
    rows = [{"configuration_id": f"s{size}", "size": size} for size in (1, 2)]
    search = {"design": "search", "search": {"maximize": "size", "max_runs": 2}}
    trainer = f"hold(1000)\nsys.exit({NO_CACHE!r})"
    protocol, out = write_protocol(tmp_path, trainer, configurations=rows, **search), tmp_path / "o"
    rlvram_json("run", protocol, "--out", out)
    assert json.loads((out / "choices/00002.json").read_text())["previous"]["cache_too_small"]

    env = changed_copy(tmp_path, REWORDED)
    audit = rlvram_json("audit", out, env=env)
    assert (audit["problems"], audit["notes"]) == ([], [])
    assert audit["slots"][0]["diagnosis"]["advice"].startswith("It is too small")
    released = shutil.copytree(TESTS / "data/release-5871471/search/campaign", tmp_path / "old")
    assert rlvram_json("audit", released, env=env)["ok"]


def test_a_runs_own_log_is_never_refused():
    """`diagnose` would refuse a file that starts like this, as a damaged gzip file."""
    code = r"import os; os.write(1, b'\x1f\x8b\x08 junk\n'); raise MemoryError"
    measured = api.measure([sys.executable, "-c", code], device="host").as_json()
    assert measured["diagnosis"]["code"] == "host_memory"
