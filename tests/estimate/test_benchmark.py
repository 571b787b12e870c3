"""The published figures are computed, and ours are held to their targets."""

import csv

import pytest

from rlvram.estimate.benchmark.run import METHODS, run_benchmark
from rlvram.estimate.benchmark.tasks import all_tasks

pytestmark = pytest.mark.lengthy

pytestmark = pytest.mark.xdist_group("benchmark")  # one worker, so that it is computed once


@pytest.fixture(scope="module")
def results():
    return run_benchmark()


def counts(score):
    keys = ("correct", "total", "approved_failures", "approved_above_margin")
    return tuple(score[key] for key in keys)


def test_source_copy_has_its_published_scores(results):
    score = results["transfer"]["source_copy"]
    assert len(all_tasks()["transfer"]) == 52
    assert counts(score) == (352, 400, 2, 12)
    assert {track: counts(each) for track, each in score["tracks"].items()} == {
        "model": (112, 144, 0, 8),
        "workload": (216, 216, 0, 0),
        "gpu_count": (20, 36, 2, 4),
        "horizon": (4, 4, 0, 0),
    }


def test_donor_copy_has_its_published_scores(results):
    score = results["holdout"]["donor_copy"]
    assert counts(score) == (76, 90, 0, 6)
    assert [each["correct"] for each in score["tracks"].values()] == [26, 24, 26]
    assert round(score["mae_mib"]) == 1613


@pytest.mark.parametrize(
    ("rule", "recall", "approved"),
    [
        ("source_copy", [1, 1, 1, 1], [6, 6, 6, 6]),
        ("headroom_guard", [0.75, 1, 1, 1], [4, 6, 6, 6]),
        ("direct_screen", [0, 0.25, 0.75, 1], [0, 2, 5, 6]),
    ],
)
def test_decision_rules_have_their_published_scores(results, rule, recall, approved):
    score = results["decision"][rule]
    assert (score["recall"], score["approved"]) == (recall, approved)
    assert score["attempts"] == [0, 4, 8, 12]
    assert not any(score["approved_failures"] + score["approved_above_margin"])


def test_ours_meets_its_targets(results):
    transfer, holdout = results["transfer"]["rlvram"], results["holdout"]["rlvram"]
    assert transfer["correct"] >= 396
    assert holdout["correct"] >= 88
    assert holdout["mae_mib"] <= 800
    assert transfer["approved_failures"] == holdout["approved_failures"] == 0


def test_ours_screens_only_what_it_doubts(results):
    score = results["decision"]["rlvram"]
    assert score["recall"][-1] == 1
    assert score["attempts"][-1] < 4
    assert not any(score["approved_failures"] + score["approved_above_margin"])


def test_ours_generalises_to_each_model_left_out(results):
    assert len(results["unseen_model"]) == 4
    for score in results["unseen_model"].values():
        assert score["correct"] >= 0.88 * score["total"]
        assert score["mae_mib"] <= 1000
        assert score["fits_wrongly"] == 0
        assert score["fits_usable"] >= 0.7 * score["usable"]


@pytest.mark.parametrize(
    ("group", "rows", "error_mib"),
    [("a100_lora", 354, 500), ("a100_full", 9, 1000), ("mi250x", 125, 2000)],
)
def test_ours_meets_its_targets_in_each_group(results, group, rows, error_mib):
    score = results["groups"][group]
    assert (score["total"], score["fits_wrongly"]) == (rows, 0)
    assert score["correct"] >= 0.88 * rows
    assert score["mae_mib"] <= error_mib
    assert all(each["mean_relative_error"] < 0.1 for each in score["stages"].values())
    assert score["stages"]["actor_update"]["scored"] >= 9


def test_the_actors_stage_is_within_ten_percent_for_each_model_left_out(results):
    scores = results["actor_stage"]
    *groups, overall = scores.values()
    assert len(groups) == 6
    assert overall["scored"] == sum(each["scored"] for each in groups) == 267
    assert all(abs(x["bias"]) <= x["mean_relative_error"] < 0.1 for x in groups)
    assert overall["mean_relative_error"] < 0.05


def test_fits_is_said_of_most_usable_rows(results):
    score = results["groups"]["a100_lora"]
    assert score["fits_usable"] >= 0.75 * score["usable"]


def test_the_text_calls_our_scores_retrospective_and_shows_the_unfitted_row(cli):
    text = cli("benchmark", text=True)
    assert "retrospective" in text
    assert "the actor's stage, its model left out" in text
    assert text.count("rlvram_unfitted") == 2
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize("kind", ["transfer", "holdout"])
def test_ours_has_never_seen_a_target(kind):
    for task in {each.track: each for each in all_tasks()[kind]}.values():
        answers = METHODS[kind]["rlvram"](task.sources, [each.case for each in task.targets])
        assert not any(answer.retrospective for answer in answers)


def write_answers(path, rows):
    path.write_text("query_id,predicted_state\n" + "".join(f"{q},{s}\n" for q, s in rows))
    return path


def transfer_truth():
    return [(q, each.state) for task in all_tasks()["transfer"] for q, each in task.queries.items()]


def test_exported_queries_can_be_answered_and_scored(cli, tmp_path):
    cli("benchmark", "--export", tmp_path)
    queries = tmp_path / "transfer_queries.csv"
    header = next(csv.reader(queries.read_text().splitlines()))
    assert not [column for column in header if "state" in column or "peak" in column]
    answers = [(p["configuration_id"], p["predicted_state"]) for p in cli("predict", queries)]
    score = cli("score", write_answers(tmp_path / "answers.csv", answers), "--name", "mine")
    assert counts(score["transfer"]["mine"]) == (400, 400, 0, 0)  # `predict` has seen them all
    assert score["holdout"] == {}
    assert "already exists" in cli("benchmark", "--export", tmp_path, exit_code=2)


def test_a_ratio_over_nothing_is_null(cli, tmp_path):
    answers = [(query, "Memory Failure") for query, _ in transfer_truth()]
    score = cli("score", write_answers(tmp_path / "a.csv", answers))["transfer"]["yours"]
    assert score["correct"] == sum(state == "memory_failure" for _, state in transfer_truth())
    assert (score["precision"], score["recall"], score["mae_mib"]) == (None, 0, None)


def test_every_mistake_in_an_answer_file_is_named(cli, tmp_path):
    _, second, third, *rest = transfer_truth()
    rows = [second, second, (third[0], "fine"), ("nope", "within_margin"), *rest]
    errors = cli("score", write_answers(tmp_path / "a.csv", rows), exit_code=2)
    for expected in ("missing 1 of", "line 3: repeats", "line 4, predicted_state", "'nope'"):
        assert expected in errors
