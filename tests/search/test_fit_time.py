"""The time limit of `fit`'s one allocation, which is no part of what the search is."""

import pytest
from support.engines import words, write_launch

from rlvram.cli.fit_outlook import outlook_keys
from rlvram.orchestrator.authoring.fit.candidates import FitRequest
from rlvram.orchestrator.authoring.fit.search_protocol import draft_search
from rlvram.orchestrator.authoring.script_protocol import Resources
from rlvram.protocols.durations import whole_minutes
from rlvram.protocols.errors import InputError
from rlvram.slurm.site import Site

LAUNCH = words(
    "data.train_batch_size=8 A.actor.ppo_mini_batch_size=8 trainer.n_gpus_per_node=4 "
    "A.actor.ppo_micro_batch_size_per_gpu=1 A.rollout.log_prob_micro_batch_size_per_gpu=1"
)


@pytest.fixture
def draft(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_launch(tmp_path, LAUNCH)
    script = tmp_path / "run.sh"
    script.write_text(f"#!/bin/bash\n#SBATCH --time=20\n{script.read_text()}")

    def drafted(within_minutes=None, **options):
        request = FitRequest(script, varied={"actor_micro_batch": [1, 2]}, **options)
        return draft_search(request, Site(), within_minutes)

    return drafted


@pytest.mark.parametrize(
    "text", ["90m", "1h30m", "1.5h", "01:30:00", "0-1:30:59", "90", "5400s", " 1 H 30 min "]
)
def test_a_duration_has_many_spellings(text):
    assert whole_minutes(text) == 90


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (
            ("", "soon", "h", "-1h", "1e3m", "inf", "1:30", "1:75:00", "30m1h", "٩m"),
            "not a duration",
        ),
        (("0", "0m", "59s", "00:00:00"), "at least 1m"),
        (("169h", "8-00:00:00", "9" * 20), "at most 168h"),
    ],
)
def test_a_bad_duration_is_refused_with_its_fix(texts, expected):
    for text in texts:
        with pytest.raises(ValueError, match=expected):
            whole_minutes(text)


def test_another_time_limit_is_the_same_search_and_costs_its_one_allocation(draft):
    usual, longer = draft(), draft(300)
    assert usual.path == longer.path
    assert outlook_keys(usual)["max_reserved_gpu_hours"] == 4 * 2
    assert outlook_keys(longer)["max_reserved_gpu_hours"] == 4 * 5
    # What the first command seals must leave room for the second, and for a run as long as that.
    cap = usual.protocol.resource_cap
    assert cap.maximum_reserved_gpu_hours >= 4 * (2 + 5)
    assert cap.payload_timeout_seconds >= 300 * 60
    assert usual.most_allocations == 1


def test_the_hours_shorten_the_allocation_and_the_other_limits_hold(draft):
    plan = draft(300, max_gpu_hours=3, max_runs=4, resources=Resources(payload_seconds=600))
    cap = plan.protocol.resource_cap
    assert (plan.placed.minutes, cap.maximum_reserved_gpu_hours) == (45, 3)
    assert (plan.most_runs, cap.payload_timeout_seconds) == (4, 600)
    for hours in 0, 0.1, float("nan"):
        with pytest.raises(InputError, match="under 2 min on 4 GPUs"):
            draft(max_gpu_hours=hours)


def test_it_asks_for_one_seed_and_seals_three(draft):
    for plan, asked, sealed in (draft(), 1, 3), (draft(seeds=5), 5, 5):
        assert plan.protocol.search.least_seeds == asked
        assert len(plan.protocol.evaluation_seeds) == sealed
    with pytest.raises(InputError, match="passing 5 seeds"):
        draft(seeds=5, max_runs=4)
