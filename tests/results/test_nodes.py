"""How the results of a run's nodes combine."""

from collections import defaultdict

import pytest

from rlvram.results.run.nodes import NodeResult, combined_result

FITS, ABOVE = ("within_margin", "completed"), ("above_margin", "completed")
FAILS, ENDED = ("memory_failure", "gpu_memory"), ("unresolved", "interrupted")
CRASHES, GAP = ("unresolved", "unknown"), ("unresolved", "invalid_trace")
FOREIGN, HOST = ("unresolved", "contaminated"), ("unresolved", "host_memory")


def result(outcome):
    lists = {"devices": [], "notes": [], "stages": {}, "detail": "why"}
    return defaultdict(lambda: None, state=outcome[0], reason=outcome[1], peak_mib=1, **lists)


def node(outcome, measurement=FITS, serves=False, as_failure=FAILS):
    results = map(result, (outcome, measurement, as_failure))
    return NodeResult("name", *results, outcome == ENDED, serves)


@pytest.mark.parametrize(
    ("head", "peer", "expected"),
    [
        (node(FITS), node(ABOVE), ABOVE),
        (node(FITS), node(CRASHES), CRASHES),
        (node(FITS), node(GAP, GAP), GAP),
        (node(ENDED), node(CRASHES), CRASHES),
        (node(CRASHES), node(FAILS), FAILS),
        (node(FAILS), node(HOST), HOST),
        (node(FAILS), node(ENDED, GAP), FAILS),
        (node(FAILS), node(GAP, GAP, as_failure=GAP), GAP),
        (node(FAILS), node(ENDED, FOREIGN, serves=True), FOREIGN),
        (node(FAILS), node(ENDED, serves=True), FAILS),
        (node(FITS), node(ENDED, ABOVE, serves=True), ABOVE),
        (node(FITS), node(ENDED, GAP, serves=True), GAP),
        (node(FITS), node(FAILS, serves=True), FITS),
        (node(ENDED), node(CRASHES, serves=True), CRASHES),
    ],
)
def test_the_deciding_node(head, peer, expected):
    combined = combined_result([head, peer], [])
    assert (combined["state"], combined["reason"]) == expected
    assert (combined["peak_mib"] is None) == (expected[1] != "completed")


@pytest.mark.parametrize("outcome", [FITS, ABOVE, FAILS])
def test_no_label_outlasts_a_missing_node(outcome):
    combined = combined_result([node(outcome)], ["node1"])
    assert (combined["state"], combined["reason"]) == ("unresolved", "missing_node")
