"""Speed, searches, growing measurements and several campaigns in the report."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.campaigns import rlvram, rlvram_json, wait_for
from support.composed import Script, compose_campaign, compose_records
from support.reports import page_of, words

from rlvram.orchestrator.authoring.follow_up import write_follow_up
from rlvram.results.audit.audited_folder import open_audited
from rlvram.results.report.figures.growth import outlook
from rlvram.results.report.figures.headroom import speed_points
from rlvram.results.report.side_by_side import match_configurations
from rlvram.results.run.growth import Forecast, Growth

OUT_OF_MEMORY = Script(40900, 2, exit_code=1, log="torch.OutOfMemoryError: CUDA out of memory.\n")


def rows_of(sizes, prefix="s"):
    return [
        {"configuration_id": f"{prefix}{n}", "actor_micro_batch": n, "total_training_steps": 2}
        for n in sizes
    ]


def by_size(row, _):
    """Sizes up to 9 fit, and each adds 100 tokens a second."""
    size = row["actor_micro_batch"]
    return Script(4000 * size, 2, metrics={"tokens": 120 * size}) if size < 11 else OUT_OF_MEMORY


def search(folder, script=by_size, taken=None, **keys):
    keys = {"design": "search", "search": {"maximize": "actor_micro_batch", "max_runs": 9} | keys}
    rows = rows_of(range(1, 17))
    return compose_campaign(
        folder, script, taken, configurations=rows, evaluation_seeds=[1, 2], **keys
    )


def test_speed_is_in_the_tables_and_drawn_against_headroom(tmp_path):
    campaign = compose_campaign(
        tmp_path, by_size, configurations=rows_of([2, 9, 10, 12]), rehearsal=True
    )
    points = speed_points(open_audited(campaign).summary)
    assert [(p.name, p.room_mib, p.speed) for p in points] == [
        *(("s9", 2912, 900), ("s2", 30912, 200), ("s10", -1088, 1000))
    ]
    page = page_of(campaign, tmp_path, traces=0)
    assert "s9 ● within margin 36,000 +2,912 rollout 1 of 1 900 1.2" in words(page, "answer")
    assert re.search(r"s9 1 ● within margin completed .* 900 1.2", words(page, "inventory"))
    assert re.search("tokens per second.*margin limit.*SIMULATED", words(page, "speed"))


def test_a_search_gives_its_answer_first_and_its_choices_in_order(tmp_path):
    campaign = search(tmp_path)
    page, answer = page_of(campaign, tmp_path, traces=0), open_audited(campaign).summary.answer
    assert "<h1>The answer is s9, with actor_micro_batch 9 and 2,912 MiB to spare.</h1>" in page
    assert re.findall('<section id="(.*?)"', page)[0] == "search"
    shown = re.findall(r"\d+ (?:trying|confirming) (s\d+), seed (\d)", words(page, "choices"))
    assert shown == [(each["configuration_id"], str(each["seed"])) for each in answer.choices]
    assert words(page, "inventory").count("not needed") == 32 - answer.runs
    assert "not_needed" not in words(page)
    assert "Unfinished" not in page


def test_a_search_names_what_it_never_timed_and_says_when_it_has_no_answer(tmp_path):
    campaign = search(tmp_path / "fast", maximize="tokens_per_second", max_runs=4, baseline="s2")
    text = words(page_of(campaign, tmp_path, traces=0), "search")
    never_timed = open_audited(campaign).summary.answer.never_timed
    assert f"Never timed {', '.join(never_timed[:-1])} and {never_timed[-1]}." in text
    assert re.search(r"A whole step is 4.50 times as fast \(.*\) as with .* baseline s2", text)
    text = words(page_of(search(tmp_path / "begun", taken=1), tmp_path, traces=0))
    assert re.search("has taken 1 of at most 9 runs.*No answer yet", text)


def test_a_search_is_followed_up_only_where_a_lost_run_left_it_open(tmp_path):
    def lose_9(row, seed):
        return Script(exit_code=3) if row["actor_micro_batch"] == 9 else by_size(row, seed)

    plan = write_follow_up(search(tmp_path, lose_9), tmp_path / "next.json").plan
    slots = sorted((claim.runs[0].configuration_id, claim.seed) for claim in plan.claims)
    assert (plan.protocol.design, slots) == ("single", [("s9", 1), ("s9", 2)])
    assert write_follow_up(search(tmp_path / "whole"), tmp_path / "none.json").plan is None


def test_campaigns_are_matched_by_their_settings_and_never_pooled(tmp_path):
    def lose_one(row, seed):
        return (
            Script(exit_code=3) if (row["configuration_id"], seed) == ("s4", 2) else by_size(row, 0)
        )

    keys = {"configurations": rows_of([2, 4]), "evaluation_seeds": [1, 2]}
    first = compose_campaign(tmp_path, lose_one, **keys)
    plan = write_follow_up(first, tmp_path / "next.json").plan
    again = compose_records(plan.path, tmp_path / "again", by_size)
    rows = [*rows_of([4], "other"), rows_of([3])[0] | {"configuration_id": "s2"}]
    simulated = compose_campaign(tmp_path / "sim", by_size, configurations=rows, rehearsal=True)
    folders, out = (first, again, simulated), tmp_path / "all.html"
    assert [
        (match.settings, {n: rows[0].label for n, rows in match.cells.items()})
        for match in match_configurations(list(map(open_audited, folders)))
    ] == [
        ("actor_micro_batch 4", {1: "unresolved", 2: "within_margin", 3: "within_margin"}),
        ("actor_micro_batch 2", {1: "within_margin"}),
        ("actor_micro_batch 3", {3: "within_margin"}),
    ]
    (again / "claims/00000/run-1/log.txt").write_text("edited")
    answer = rlvram_json("report", *folders, first, "--out", out, exit_code=1)
    assert [(each["ok"], each["rehearsal"]) for each in answer["campaigns"]] == [
        *((True, False), (False, False), (True, True))
    ]
    assert answer["problems"][0]["place"].startswith(str(again))
    page = out.read_text(encoding="utf-8")
    assert "A follow-up of 1 · study" in words(page, "campaign-2")
    marked = [re.findall("SIMULATED|AUDIT FAILED", words(page, f"campaign-{n}")) for n in (1, 2, 3)]
    assert list(map(set, marked)) == [set(), {"AUDIT FAILED"}, {"SIMULATED"}]
    assert words(page, "matches").count("within margin simulated") == 2
    ids = re.findall(r' id="(.*?)"', page)
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize(
    ("slope", "limit", "expected"),
    [
        (None, None, "A trend needs 5 steps"),
        (0, None, "no growth"),
        (12.5, None, "grows by 12.5 MiB a step, and is levelling off"),
        (12.5, Forecast(7, 1, 1, True), "passed the margin limit in step 7."),
        (1, Forecast(1200, 9000, 86400, False), "1,200, 2.5 hours after the start (1970-01-02"),
        (1e-9, Forecast(10**13, 1e15, 1e15, False), "days after the start."),
    ],
)
def test_the_outlook_says_only_what_the_trend_shows(slope, limit, expected):
    assert expected in outlook(Growth({}, slope, limit), is_running=True)


GROWING = """
import json, os, time
trace = os.path.join(os.path.dirname(os.environ["RLVRAM_EVENTS"]), "trace.csv")

def wait_for_samples():
    for _ in range(2):
        size = os.path.getsize(trace)
        while os.path.getsize(trace) == size:
            time.sleep(0.02)

held = []
for step in range(1, 7):
    held.append(b"x" * 30 * 2**20)
    wait_for_samples()
    with open(os.environ["RLVRAM_EVENTS"], "a") as events:
        print(json.dumps({"step": step, "time": time.time()}), file=events)
wait_for_samples()
open("paused-1", "w").close()
while not os.path.exists("go"):
    time.sleep(0.05)
"""


@pytest.mark.lengthy
def test_a_running_measurement_shows_each_step_and_when_it_would_pass_the_margin(tmp_path):
    arguments = ("--device", "host", "--out", "job", "--", sys.executable, "-c", GROWING)
    with ThreadPoolExecutor() as pool:
        measuring = pool.submit(rlvram, "measure", *arguments, cwd=tmp_path)
        try:
            wait_for((tmp_path / "paused-1").exists)
            page = page_of(tmp_path / "job", tmp_path)
        finally:
            (tmp_path / "go").touch()
        measuring.result()
    assert re.search("still running, with a peak of .* would pass the margin limit in", words(page))
    assert re.search(r"Each step, the latest first .* MiB 6 \d+ ", words(page, "growth"))
    assert 'id="failures"' not in page
