"""What the terminal and the report tell of a search. The jobs are simulated."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import simulated_jobs as jobs
from support.composed import Script, compose_campaign
from support.composed_searches import OUT_OF_MEMORY, compose_fit
from support.reports import page_of, words

from rlvram.cli.fit_answer import print_fit_answer
from rlvram.cli.main import rlvram
from rlvram.cli.output import start_verbosity
from rlvram.orchestrator.authoring.fit.recommendation import recommendation
from rlvram.protocols.probing.history import LossEffect
from rlvram.protocols.probing.stages import ACTOR_UPDATE, ROLLOUT, SPLIT_COLUMNS
from rlvram.protocols.search.findings import Speedup
from rlvram.results.audit.recompute import audit_campaign
from rlvram.results.report.search.names import split_of
from rlvram.results.report.search.sizes import size_curves
from rlvram.results.report.search.story import tell
from rlvram.results.store.records import PROBES, PROOF, SETTINGS

RELEASE = Path(__file__).parents[1] / "data/release-5871471"
JOB = jobs.Job(1, jobs.CAUTIOUS)
CALLED_UNRESOLVED = re.compile("unresolved(?! work included)", re.I)  # but in the costs' caption
# One start-up that probes, and one proof.
SHORT = {"max_runs": 2}


def printed(*arguments):
    result = CliRunner().invoke(rlvram, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def told(summary, **changes):
    story = tell(summary, replace(summary.answer, **changes))
    return story, {fact.heading: fact.text for fact in [*story.lead, *story.facts]}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return audit_campaign(compose_fit(tmp_path_factory.mktemp("fit"), JOB, **SHORT))


@pytest.fixture
def fit_output(capsys):
    def run(summary):
        with rlvram.make_context("rlvram", ["audit"]) as context:
            start_verbosity(context, None, verbose=False)
            print_fit_answer(summary, recommendation(summary))
        return capsys.readouterr().out

    return run


def test_every_command_leads_with_the_overrides_the_gain_and_the_headroom(fitted, fit_output):
    found, shown = recommendation(fitted), fit_output(fitted)
    lead = re.search(r"Add these after.*?:\n(.*?)\nGain: (.*?)\nHeadroom: (.*?)\n\n", shown, re.S)
    assert shown[: lead.start()].splitlines() == [
        "REHEARSAL on simulated GPUs: nothing here is a measurement."
    ]
    assert shlex.split(lead[1].replace("\\\n", "")) == found.overrides != []
    estimate, low, high = map(float, re.findall(r"\d\.\d+", lead[2])[:3])
    assert low <= found.speedup["low"] < found.speedup["high"] <= high
    assert estimate == pytest.approx(found.speedup["estimate"], abs=0.005)
    assert lead[3].startswith(f"{found.headroom_mib:,.0f} MiB below the margin limit")
    assert "Proven: These settings passed 2 real steps, the worst-case batch" in shown
    assert "2 of at most 2 runs" in shown
    assert not re.search(r"unresolved|\bc\d+\b", shown, re.I)  # nor any of the sealed candidates
    story = shown[lead.start() : shown.index("\nAudit passed")]
    for command in ("audit", "status"):
        assert story in printed(command, fitted.campaign.folder)


def test_the_curves_hold_the_jobs_true_memory_and_time(fitted):
    curves = size_curves(fitted)
    assert [*dict.fromkeys(curve.stage for curve in curves)] == [ROLLOUT, *jobs.STAGES]
    columns, compared = SPLIT_COLUMNS[ACTOR_UPDATE], 0
    for curve in (each for each in curves if each.stage == ACTOR_UPDATE):
        for size in curve.sizes:
            split = (curve.unit == "token budget", size.value, size.value)
            settings = JOB.own | dict(zip(columns, split, strict=True))
            assert size.peak_mib == pytest.approx(JOB.peak_mib(ACTOR_UPDATE, settings), rel=0.01)
            if size.seconds:  # of a whole step, though a probe replays only a part of one
                true_seconds = JOB.stage_seconds(ACTOR_UPDATE, settings)
                assert size.seconds == pytest.approx(true_seconds, rel=0.3)
                compared += 1
    assert compared > 3
    advised = JOB.own | fitted.answer.settings
    for role, settings in (("yours", JOB.own), ("advised", advised)):
        places = [
            (curve.unit, size.value)
            for curve in curves
            for size in curve.sizes
            if curve.stage == ACTOR_UPDATE and role in size.role
        ]
        assert places == [split_of(ACTOR_UPDATE, settings)]


@pytest.mark.lengthy
def test_the_report_leads_with_the_same_and_takes_probing_for_no_failure(fitted, tmp_path):
    page = page_of(fitted.campaign.folder, tmp_path, traces=2)
    story, facts = told(fitted)
    assert re.findall('<section id="(.*?)"', page)[:2] == ["search", "sizes"]
    pasted = " ".join(story.pasted.split())
    assert f"{pasted} Gain {facts['Gain']} Headroom {facts['Headroom']}" in words(page, "search")
    assert re.search("actor's update, by .*margin limit 77,481", words(page, "sizes"))
    assert {"yours", "advised", "SIMULATED"} <= {*words(page, "sizes").replace(",", "").split()}
    assert words(page, "failures").endswith("No run has failed.")
    assert not CALLED_UNRESOLVED.search(words(page))


def test_without_a_worst_case_nothing_says_proven(tmp_path, fit_output):
    def no_seam(script, _number):
        unavailable = {"event": "unavailable", "reason": "This <b>release</b> has no seam."}
        if PROBES in script.files:
            return replace(script, files={PROBES: [unavailable]})
        skipped = [{"event": "skipped", "reason": "No worst case here."}, {"event": "ended"}]
        return replace(script, files=script.files | {PROOF: skipped})

    folder = compose_fit(tmp_path, JOB, change=no_seam, **SHORT)
    summary, page = audit_campaign(folder), page_of(folder, tmp_path, traces=0)
    assert recommendation(summary).overrides == []
    assert "<b>release" not in page
    for text in (" ".join(fit_output(summary).split()), words(page)):
        assert "Keep your settings" in text
        assert re.search("<b>release</b> has no seam.*whole runs", text)
        assert "Longer responses need more memory" in text
        assert not re.search(r"proven\b", text, re.I)


def test_a_probe_that_runs_out_of_memory_is_drawn_and_is_no_failure(tmp_path):
    def kill_the_largest(script, number):
        if number > 1:
            return script
        lines = script.files[PROBES]
        last = max(
            n
            for n, line in enumerate(lines)
            if (line["event"], line.get("stage"), line.get("batch"))
            == ("started", ACTOR_UPDATE, "worst_case")
        )
        killed.append(split_of(ACTOR_UPDATE, lines[0]["launched"] | lines[last]["settings"]))
        files = {PROBES: lines[: last + 1]}
        return Script(81559, stages={ACTOR_UPDATE: 1}, exit_code=1, log=OUT_OF_MEMORY, files=files)

    killed = []
    summary = audit_campaign(compose_fit(tmp_path, JOB, 1, kill_the_largest))
    curves = size_curves(summary)
    assert [(c.unit, s.value) for c in curves for s in c.sizes if s.is_out_of_memory] == killed
    story, facts = told(summary)
    assert (story.headline, "Unresolved" in facts) == ("No answer yet.", False)
    assert "run the same command again" in facts["What to do"]


def test_a_start_up_that_crashes_before_its_probes_is_unresolved_in_the_json_too(tmp_path):
    crash = Script(exit_code=1, log="ModuleNotFoundError: No module named 'flash_attn'\n")
    summary = audit_campaign(compose_fit(tmp_path, JOB, 1, lambda *_: crash))
    assert [run["purpose"] for run in recommendation(summary).unresolved_runs] == ["probe"]
    assert told(summary)[1]["Unresolved"].startswith("Run 1 (a start-up that probes)")


def test_the_json_has_gradient_checks_apart_from_probes_and_the_story_counts_alike(fitted):
    found = recommendation(fitted)
    assert {probe["batch"] for probe in found.probes} == {"real", "worst_case"}
    assert {check["batch"] for check in found.gradient_checks} == {"uneven"}
    counts = f"{len(found.probes)} probes, {len(found.gradient_checks)} gradient check"
    assert counts in told(fitted)[1]["Took"]


def test_the_story_names_what_does_not_fit_and_what_changes_the_training(fitted):
    loss = {"actor_rollout_ref.actor.loss_agg_mode": "seq-mean-token-sum-norm"}
    _, facts = told(fitted, loss_effects=[LossEffect(ACTOR_UPDATE, 0.8, False, loss)])
    assert re.search("actor's update stays.*80%.*loss_scale_factor", facts["Left alone"])
    _, facts = told(
        fitted,
        loss_effects=[LossEffect(ACTOR_UPDATE, 0.8, True, loss)],
        baseline_fits=False,
        holds_to_response_tokens=1280,
        speedup=None,
    )
    assert re.search("actor's update is changed.*80%", facts["Changes training"])
    assert "up to about 1,280 tokens" in facts["Too large"]
    assert facts["Gain"].startswith("Not timed: the change is for memory")


@pytest.mark.parametrize(
    ("low", "shown"),
    [(1.1299, "(1.12 to 1.31)"), (1.0044, "(1.004 to 1.301)"), (1.0002, "(1.0002")],
)
def test_rounding_neither_narrows_an_interval_nor_hides_that_it_is_clear_of_1(fitted, low, shown):
    story, facts = told(fitted, speedup=Speedup(low=low, estimate=1.2, high=1.3001))
    assert shown in facts["Gain"]
    assert shown in story.sentence


def test_an_override_is_pasted_as_one_word_and_stays_text(tmp_path):
    def odd_override(script, _number):
        columns = {"a.b": {"value": "<i>$(x) 'y'", "existed": False}}
        return replace(script, files=script.files | {SETTINGS: [{"columns": columns}]})

    folder = compose_fit(tmp_path, JOB, change=odd_override, probes=None, max_runs=1)
    summary = audit_campaign(folder)
    assert shlex.split(told(summary)[0].pasted) == recommendation(summary).overrides
    assert "&lt;i&gt;$(x)" in page_of(folder, tmp_path, traces=0)


def sized_search(folder, script, **search):
    rows = [{"configuration_id": f"s{n}", "actor_micro_batch": n} for n in range(1, 9)]
    search = {"maximize": "actor_micro_batch", "max_runs": 7} | search
    keys = {"design": "search", "search": search, "evaluation_seeds": [1, 2, 3]}
    return compose_campaign(folder, script, configurations=rows, **keys)


def test_a_candidate_is_shown_by_its_standing_and_not_by_its_missing_seeds(tmp_path):
    def by_size(row, _seed):
        size = row["actor_micro_batch"]
        return Script(7000 * size) if size < 6 else Script(40900, exit_code=1, log=OUT_OF_MEMORY)

    folder = sized_search(tmp_path, by_size)
    page, shown = page_of(folder, tmp_path, traces=0), printed("audit", folder)
    assert re.search("s5 ● the answer .* s4 ● within margin .* s6 ✖ out of memory", words(page))
    assert re.search(r"s5 +the answer .*\ns4 +within margin .*\ns6 +out of memory", shown)
    for text in (words(page), shown):
        assert "5 of at most 7 runs" in text
        assert not CALLED_UNRESOLVED.search(text)
    [whole] = [curve for curve in size_curves(audit_campaign(folder)) if not curve.stage]
    assert [(size.value, size.peak_mib, size.is_out_of_memory) for size in whole.sizes] == [
        *((4, 28000, False), (5, 35000, False), (6, None, True))
    ]


def test_a_search_without_an_answer_says_why_and_lists_each_unresolved_run(tmp_path):
    too_large = Script(40900, exit_code=1, log=OUT_OF_MEMORY)
    shown = printed("audit", sized_search(tmp_path / "large", lambda *_: too_large))
    assert re.search("No answer: nothing .* fits within the margin.\nWhat to do: ", shown)
    folder = sized_search(tmp_path / "broken", lambda *_: Script(exit_code=3))
    answer = json.loads(printed("audit", folder, "--json"))["answer"]
    listed = re.findall(r"Unresolved: Run (\d+)", printed("audit", folder))
    assert listed == [str(run["choice"]) for run in answer["unresolved_runs"]] != []


def test_a_search_of_an_earlier_release_is_told_in_the_same_way(tmp_path):
    folder = shutil.copytree(RELEASE / "search", tmp_path / "search") / "campaign"
    text = words(page_of(folder, tmp_path, traces=0))
    assert re.search("3 of at most 5 runs.*s2 ● the answer.*s3 ✖ out of memory", text)
    assert not CALLED_UNRESOLVED.search(text)
    assert not re.search(r"proven\b", text, re.I)


def test_a_search_for_the_longest_response_is_pictured_by_length(tmp_path):
    lengths = {"own": jobs.RESPONSE_CAP, "longer": 3072}
    rows = [{"configuration_id": n, **JOB.own, "max_response_length": lengths[n]} for n in lengths]
    folder = compose_fit(tmp_path, JOB, rows=rows, maximize="max_response_length", **SHORT)
    summary = audit_campaign(folder)
    [curve] = [each for each in size_curves(summary) if each.stage == ACTOR_UPDATE]
    roles = {size.role: size.value for size in curve.sizes if size.role}
    assert (curve.unit, roles) == (
        "response tokens",
        {"yours": jobs.RESPONSE_CAP, "advised": summary.answer.value},
    )
