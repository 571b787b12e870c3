"""The published plan, and the balance of every other."""

import math
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from protocol_files import PROTOCOL, plan_of

from rlvram.protocols.configuration import Configuration
from rlvram.protocols.planning.load import load_plan
from rlvram.protocols.planning.plan import plan_claims
from rlvram.protocols.planning.randomization import balanced_subsets
from rlvram.protocols.schema import PROSE_KEYS, Protocol

PUBLISHED = Path(__file__).parents[1] / "data" / "published_protocol.json"
SEEDS = st.integers(-(2**40), 2**40)


def smaller_first(claim):
    return claim.runs[0].gpu_count < claim.runs[1].gpu_count


def spread(uses, possible):
    """The most uses less the fewest, among `possible` things."""
    return max(uses.values()) - (min(uses.values()) if len(uses) == possible else 0)


def test_the_published_protocol_has_its_stated_size():
    plan = load_plan(PUBLISHED)
    assert (plan.pair_count, plan.run_count, len(plan.configurations)) == (9, 18, 6)
    assert plan.max_reserved_gpu_hours == 33
    assert plan.warnings == []


def test_the_published_protocol_has_its_stated_balance():
    claims = load_plan(PUBLISHED).claims
    assert Counter(map(smaller_first, claims)) == {True: 5, False: 4}
    assert len({(claim.workload_id, smaller_first(claim)) for claim in claims}) == 3 * 2
    subsets = [run.ordinals for claim in claims for run in claim.runs if run.gpu_count == 2]
    assert sorted(Counter(subsets).values()) == [1, 1, 1, 2, 2, 2]
    assert sorted(Counter(sum(subsets, ())).values()) == [4, 4, 5, 5]


def test_host_capacity_is_the_published_protocol_without_its_hashes():
    shipped, published = load_plan("host_capacity"), load_plan(PUBLISHED)
    assert shipped.claims == published.claims
    assert shipped.configurations == published.configurations
    ours, theirs = shipped.protocol.model_dump(), published.protocol.model_dump()
    differing = {key for key in ours if ours[key] != theirs[key] and not key.endswith("sha256")}
    assert differing - set(PROSE_KEYS) == {"group", "specified_at_utc"}


def test_the_draw_never_changes():
    """A frozen protocol must give the same claims under any later rlvram, on any Python."""
    drawn = [
        (claim.workload_id, claim.seed, *(run.ordinals for run in claim.runs))
        for claim in load_plan(PUBLISHED).claims
    ]
    every = (0, 1, 2, 3)
    assert drawn == [
        ("gsm8k", 163, (0, 3), every),
        ("gsm8k", 162, every, (2, 3)),
        ("math", 162, every, (0, 1)),
        ("math", 163, (0, 3), every),
        ("gsm8k", 161, (1, 2), every),
        ("math", 161, every, (0, 2)),
        ("longer_prompt_code", 161, (2, 3), every),
        ("longer_prompt_code", 163, every, (1, 3)),
        ("longer_prompt_code", 162, (0, 1), every),
    ]


@given(
    seeds=st.tuples(SEEDS, SEEDS, SEEDS),
    pairs_by_workload=st.lists(st.integers(1, 3), min_size=1, max_size=4),
    repeats=st.integers(1, 7),
    gpus=st.integers(2, 8),
    data=st.data(),
)
def test_any_paired_plan_is_complete_and_balanced(seeds, pairs_by_workload, repeats, gpus, data):
    smaller = data.draw(st.integers(1, gpus - 1))
    rows = [
        Configuration(
            configuration_id=f"w{workload}-{pair}-{count}",
            workload_id=f"w{workload}",
            max_num_seqs=pair + 1,
            gpu_count=count,
        )
        for workload, pairs in enumerate(pairs_by_workload)
        for pair in range(pairs)
        for count in (smaller, gpus)
    ]
    draws = dict(zip(("order_seed", "subset_seed", "acquisition_seed"), seeds, strict=True))
    sizes = {"evaluation_seeds": list(range(repeats)), "allocation_gpus": gpus}
    protocol = Protocol(**PROTOCOL | draws | sizes)
    claims = plan_claims(protocol, rows)

    slots = [(run.configuration_id, claim.seed) for claim in claims for run in claim.runs]
    assert sorted(slots) == sorted((r.configuration_id, s) for r in rows for s in range(repeats))
    assert [claim.index for claim in claims] == list(range(len(claims)))
    assert sum(map(smaller_first, claims)) == math.ceil(len(claims) / 2)
    lead = defaultdict(int)
    for claim in claims:
        for stratum in (claim.workload_id, min(run.configuration_id for run in claim.runs)):
            lead[stratum] += 1 if smaller_first(claim) else -1
    assert set(lead.values()) <= {-1, 0, 1}
    subsets = [run.ordinals for claim in claims for run in claim.runs if run.gpu_count == smaller]
    assert spread(Counter(subsets), math.comb(gpus, smaller)) <= 1
    assert spread(Counter(sum(subsets, ())), gpus) <= 1
    assert plan_claims(protocol, rows[::-1]) == claims


@given(seed=SEEDS, gpus=st.integers(1, 9), data=st.data())
def test_subsets_of_mixed_sizes_are_balanced(seed, gpus, data):
    counts = data.draw(st.dictionaries(st.integers(1, gpus), st.integers(1, 80), min_size=1))
    sizes = list(Counter(counts).elements())
    subsets = balanced_subsets(sizes, gpus, seed)
    assert [len(set(subset) & set(range(gpus))) for subset in subsets] == sizes
    assert spread(Counter(sum(subsets, ())), gpus) <= 1
    for size in counts:
        assert spread(Counter(s for s in subsets if len(s) == size), math.comb(gpus, size)) <= 1


@pytest.mark.parametrize("key", ["order_seed", "subset_seed", "acquisition_seed"])
def test_each_seed_decides_one_thing(tmp_path, key):
    def draws(value):
        claims = plan_of(tmp_path, evaluation_seeds=list(range(20)), **{key: value}).claims
        return {
            "order_seed": {claim.seed: smaller_first(claim) for claim in claims},
            "subset_seed": {claim.seed: set(claim.runs) for claim in claims},
            "acquisition_seed": [claim.seed for claim in claims],
        }

    one, other = draws(1), draws(2)
    assert [name for name in one if one[name] != other[name]] == [key]


def test_a_single_design_has_one_run_in_each_claim(tmp_path):
    plan = plan_of(tmp_path, design="single")
    assert [len(claim.runs) for claim in plan.claims] == [1] * 6
    assert plan.pair_count == 0
