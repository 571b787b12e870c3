"""The rule of a search, played against made-up peaks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.played_searches import LIMIT, SEEDS, plan_of, played, sizes, space_of

from rlvram.protocols.errors import InputError
from rlvram.protocols.schema import SealedPrediction
from rlvram.protocols.search.conclusion import conclude
from rlvram.protocols.search.rule import next_slot
from rlvram.protocols.search.runs import NextSlot, Run, SlotResult

SIZES = range(1, 33)


def play(plan, peak_of, speed_of=lambda row: None, predictions=()):
    """`peak_of` gives a row's and a seed's peak, or None for an unresolved run."""

    def trainer(slot):
        row = plan.configurations[slot.configuration_id]
        peak = peak_of(row, slot.seed)
        return {"peak_mib": peak, "tokens_per_second": speed_of(row)} if peak else {}

    found, runs = played(space_of(plan, predictions), trainer)
    assert found.finished
    return found.configuration_id, [run.result for run in runs]


def curve(shape, largest):
    """Peaks that pass the limit between `largest` and the next size."""
    edge = largest + 0.5
    return {
        "steep": lambda size: 1000 + (LIMIT - 1000) * size / edge,
        "gentle": lambda size: LIMIT + 150 * (size - edge),
        "square": lambda size: 2000 + (LIMIT - 2000) * (size / edge) ** 2,
        "root": lambda size: LIMIT * (size / edge) ** 0.5,
        "cliff": lambda size: 20000 if size < edge else 50000,
        "plateau": lambda size: max(33000, LIMIT + 1500 * (size - edge)),
    }[shape]


SHAPES = ("steep", "gentle", "square", "root", "cliff", "plateau")


@pytest.mark.parametrize("shape", SHAPES)
def test_the_largest_of_32_sizes_is_proven_in_8_runs(shape):
    for largest in range(33):
        peak_of = curve(shape, largest)
        answer, runs = play(sizes(), lambda row, _, peak_of=peak_of: peak_of(row.size))
        assert answer == (f"s{largest}" if largest else None)
        assert len(runs) <= 8
        assert largest == 32 or f"s{largest + 1}" in {run.configuration_id for run in runs}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("high_seed", SEEDS)
def test_a_seed_that_peaks_higher_costs_at_most_14_runs(shape, high_seed):
    for base in (curve(shape, largest) for largest in SIZES):

        def peak_of(row, seed, base=base):
            return base(row.size) + 3000 * (seed == high_seed)

        fitting = [
            n for n, row in sizes().configurations.items() if peak_of(row, high_seed) <= LIMIT
        ]
        answer, runs = play(sizes(), peak_of)
        assert answer == (fitting[-1] if fitting else None)
        assert len(runs) <= 14


PEAKS = st.sampled_from([None, 9000, 20000, 30000, 38912, 38913, 40000, 60000])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), st.integers(1, 8), st.integers(3, 24), st.booleans(), st.booleans())
def test_no_answer_has_a_seed_that_is_not_within_the_margin(
    data, count, max_runs, for_speed, predicted
):
    plan = sizes(count, "tokens_per_second" if for_speed else "size", max_runs)
    predictions = {
        name: SealedPrediction(predicted_state="within_margin", peak_mib=data.draw(PEAKS))
        for name in (plan.configurations if predicted else ())
    }
    speeds = st.integers(1, 5)
    answer, runs = play(plan, lambda *_: data.draw(PEAKS), lambda _: data.draw(speeds), predictions)
    assert len({run[:2] for run in runs}) == len(runs)
    passed = [run[:2] for run in runs if run.label == "within_margin"]
    proven = [name for name in plan.configurations if all((name, s) in passed for s in SEEDS)]
    assert answer in proven if proven else answer is None
    assert for_speed or answer == (proven[-1] if proven else None)


def test_an_unresolved_run_is_neither_a_failure_nor_a_success():
    first = next_slot(space_of(sizes()), []).configuration_id
    line = curve("steep", 25)

    def lost(name):
        return lambda row, seed: None if row.configuration_id == name else line(row.size)

    assert play(sizes(), lost(first))[0] == "s25"
    assert play(sizes(), lost("s25"))[0] == "s24"


@pytest.mark.parametrize("max_runs", [3, 4, 5])
def test_few_runs_still_prove_something(max_runs):
    answer, _ = play(sizes(max_runs=max_runs), lambda row, _: curve("steep", 20)(row.size))
    assert int(answer[1:]) <= 20


def test_a_failure_says_nothing_of_a_candidate_that_offloads_more():
    grid = {"actor_micro_batch": [1, 2, 4, 8, 16], "parameter_offload": [False, True]}
    plan = plan_of(grid, "actor_micro_batch")

    def peak_of(row, _):
        return 30000 + 3000 * row.actor_micro_batch - 20000 * row.parameter_offload

    best = plan.configurations[play(plan, peak_of)[0]]
    assert (best.actor_micro_batch, best.parameter_offload) == (8, True)


def test_too_small_a_cache_does_not_rule_out_larger_shares():
    plan = plan_of({"vllm_gpu_memory_utilization": [0.1, 0.2, 0.3]}, "vllm_gpu_memory_utilization")
    space = space_of(plan)
    _, middle, largest = space.candidates
    failure = SlotResult(middle.configuration_id, 1, "memory_failure")
    for cache_too_small, standing in ((False, "ruled_out"), (True, "not_tried")):
        result = failure._replace(cache_too_small=cache_too_small)
        found = conclude(space, [Run(NextSlot(*failure[:2], "screen"), result)])
        assert found.standings[largest.configuration_id] == standing


def test_the_fastest_need_not_be_the_largest():
    plan = sizes(12, "tokens_per_second", max_runs=12)
    answer, _ = play(
        plan, lambda row, _: curve("steep", 9)(row.size), lambda r: 99 - (r.size - 4) ** 2
    )
    assert answer == "s4"


def test_a_search_for_speed_ends_if_the_trainer_reports_none():
    answer, runs = play(sizes(12, "tokens_per_second"), lambda *_: 9000)
    assert (answer, len(runs)) == (None, 2)


@pytest.mark.parametrize(("max_runs", "verdict"), [(3, "measure"), (9, "no")])
def test_the_baseline_is_timed_with_few_runs_and_against_a_prediction(max_runs, verdict):
    grid = {"size": [1, 2, 3], "total_training_steps": 2}
    plan = plan_of(grid, "tokens_per_second", max_runs=max_runs, baseline="size3")
    sealed = SealedPrediction(predicted_state="above_margin", peak_mib=39000, verdict=verdict)
    predictions = dict.fromkeys(plan.configurations, sealed.model_copy(update={"verdict": "fits"}))
    answer, _ = play(plan, lambda *_: 9000, lambda row: row.size, predictions | {"size3": sealed})
    assert answer == "size3"


def test_a_failure_says_nothing_of_another_kind():
    rows = [
        {"configuration_id": f"s{n}", "size": n, "bits": "many" if n < 7 else "few"}
        for n in range(1, 9)
    ]
    answer, _ = play(plan_of(rows), lambda row, _: 50000 if 2 < row.size < 7 else 9000)
    assert answer == "s8"


def test_without_max_runs_the_cap_decides():
    plan = plan_of({"size": list(SIZES)}, hours=10.5)
    assert (plan.most_runs, plan.max_reserved_gpu_hours) == (10, 10)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"maximize": "sise"}, "did you mean 'size'"),
        ({"maximize": "colour"}, "not a number"),
        ({"maximize": "tokens_per_second"}, "two steps"),
        ({"max_runs": 2}, "takes 3 runs"),
        ({"max_runs": 6, "hours": 5}, "6 claims"),
        ({"baseline": "nobody"}, "no configuration"),
        ({"least_seeds": 4}, "only 3 evaluation_seeds"),
        ({"probes": {"starts": [{}]}}, "changes to a baseline"),
        ({"probes": {"starts": [{}]}, "baseline": "size1"}, "can maximize only"),
        ({"keys": {"design": "single"}}, "set design: search"),
        ({"keys": {"search": None}}, "search: {maximize"),
    ],
)
def test_a_search_that_cannot_work_is_refused(options, expected):
    with pytest.raises(InputError, match=expected):
        plan_of({"size": [1, 2], "colour": ["red"]}, **options)
