import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.campaigns import rlvram, rlvram_json
from support.composed import Script, compose_campaign
from support.fake_gpu import OUT_OF_MEMORY
from support.reports import page_of, words

from rlvram.protocols.configuration import Configuration
from rlvram.protocols.errors import InputError
from rlvram.results.audit.audited_folder import open_audited
from rlvram.results.audit.output_files import replacing
from rlvram.results.report.figures.feasibility import lay_out
from rlvram.results.report.page import write_report
from rlvram.results.report.wording import headline
from rlvram.results.store.campaign import open_campaign
from rlvram.results.store.history import record_stop

FORMAT_1 = Path(__file__).parents[1] / "data" / "campaign-format-1"
MARKUP = "<img src=x onerror=alert(1)>"
FAILING = Script(40123, exit_code=1, log=f"{OUT_OF_MEMORY} {MARKUP}\n")
CHROMIUM_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
)


def with_peaks(tmp_path, peaks, **keys):
    """A configuration for each peak; None runs out of memory, and 0 does no step."""
    rows = [{"configuration_id": f"c{n}", "mib": mib} for n, mib in enumerate(peaks)]
    special = {None: FAILING, 0: Script(steps=0)}
    return compose_campaign(
        tmp_path,
        lambda row, _: special.get(mib := peaks[int(row["configuration_id"][1:])]) or Script(mib),
        configurations=rows,
        **keys,
    )


@pytest.mark.parametrize(
    ("peaks", "answer"),
    [
        ([38912], "The configuration fits, with 0 MiB to spare."),
        ([38913], "The configuration does not fit."),
        ([38000, 30000, None], "2 of 3 configurations fit, with 912 to 8,912 MiB to spare."),
        ([39000, None], "None of 2 configurations fits."),
        ([None, 0], "No configuration is known to fit; 1 is unresolved."),
        ([0], "No configuration has a label."),
    ],
)
def test_the_headline_is_the_answer(tmp_path, peaks, answer):
    assert headline(open_audited(with_peaks(tmp_path, peaks))) == answer


def test_a_real_campaign_has_every_section_with_the_answer_first(tmp_path):
    page = page_of(FORMAT_1, tmp_path, traces=4)
    assert re.findall('<section id="(.*?)"', page) == [
        *(
            "answer",
            "speed",
            "map",
            "memory",
            "failures",
            "growth",
            "pairs",
            "predictions",
            "costs",
        ),
        *("inventory", "provenance"),
    ]
    assert "gpu2-mb8 ● within margin 30,492 +8,420 actor_update 2 of 2" in words(page, "answer")
    assert "gpu2-mb16 ◇ unresolved (partial 33,491) –" in words(page, "answer")
    assert "GPU 1, up to 30,492" in words(page, "memory")
    assert "capacity 40,960" in words(page, "memory")
    assert re.search("gpu_memory in actor_update · 2 runs.*What to do", words(page, "failures"))
    assert "gpu2-mb8 gpu1-mb8 2 −9,500" in words(page, "pairs")
    assert "guess 1 of 3 1 1 1 1 750" in words(page, "predictions")
    assert len(re.findall(r"gpu\d-mb\d+ [12] ", words(page, "inventory"))) == 8
    assert open_campaign(FORMAT_1).header["protocol_sha256"] in words(page, "provenance")
    assert "SIMULATED" not in page


def test_a_failed_runs_peak_is_only_ever_partial(tmp_path):
    page = page_of(with_peaks(tmp_path, [None]), tmp_path)
    assert "40,123" not in words(page, "answer")
    assert "partial evidence" in words(page, "memory")
    assert "(partial 40,123)" in words(page, "inventory")


def test_growth_counts_from_the_second_step(tmp_path):
    readings = [{"during": "actor_update", "reserved_mib": mib} for mib in (7000, 9000, "torn")]
    script = Script(30000, steps=5, growth_mib=250, files={"allocator-7.jsonl": readings})
    page = page_of(compose_campaign(tmp_path, lambda *_: script), tmp_path)
    assert "2 to 5 30,250 31,000 +750 +250.0" in words(page, "growth")
    assert "actor_update – 9,000" in words(page, "memory")


def test_a_rehearsal_is_marked_in_every_figure_and_table(tmp_path):
    campaign = with_peaks(tmp_path, [30000, None], rehearsal=True)
    page = page_of(campaign, tmp_path, figures=tmp_path / "figures")
    assert "nothing here is a measurement" in page[: page.index("<h1>")]
    parts = re.findall("<svg.*?</svg>|<caption>.*?</caption>", page, re.S)
    assert [part for part in parts if not re.search("SIMULATED|>simulated<", part)] == []
    names = ("feasibility", "headroom", "memory-c0-seed1")
    saved = sorted(path.name for path in (tmp_path / "figures").iterdir())
    assert saved == [f"{name}.{kind}" for name in names for kind in ("png", "svg")]
    for name in names:
        drawing = ElementTree.parse(tmp_path / "figures" / f"{name}.svg").getroot()
        assert "SIMULATED" in "".join(drawing.itertext())
        assert (tmp_path / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_host_memory_is_never_called_gpu_memory(tmp_path):
    page = page_of(with_peaks(tmp_path, [30000, 41000], device="host"), tmp_path, traces=2)
    assert "over_capacity in rollout" in words(page, "failures")
    assert "GPU" not in words(page)


@pytest.mark.parametrize("taken", [0, 1])
def test_an_unfinished_campaign_says_so(tmp_path, taken):
    campaign = compose_campaign(tmp_path, taken=taken, evaluation_seeds=[1, 2, 3])
    record_stop(campaign=open_campaign(campaign), action="stop", reason="The node is needed.")
    text = words(page_of(campaign, tmp_path))
    top = text[: text.index("No configuration has a label yet.")]
    assert f"Unfinished. {3 - taken} of 3 runs have no result" in top
    assert "The node is needed." in top


def test_a_failed_audit_comes_first_and_its_run_is_not_drawn(tmp_path):
    campaign = compose_campaign(tmp_path, lambda *_: Script(31234))
    trace = campaign / "claims/00000/run-1/trace.csv"
    trace.write_text(trace.read_text().replace("31234", "30999"))
    answer = rlvram_json("report", campaign, "--out", tmp_path / "report.html", exit_code=1)
    assert (answer["ok"], answer["report"]) == (False, str(tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert re.search("Audit FAILED.*run-1/trace.csv.*<h1>", page, re.S)
    assert "AUDIT FAILED" in words(page, "answer")
    assert "30,999" not in page


def test_a_large_campaign_lists_every_run_and_draws_some_of_each_label(tmp_path):
    peaks = [None, 39500, *range(30000, 38000, 100)]
    page = page_of(with_peaks(tmp_path, peaks, evaluation_seeds=[1, 2]), tmp_path, traces=3)
    assert re.findall(r'aria-label="Memory over time of (c\d+)', page) == ["c81", "c1", "c0"]
    assert "3 of 164 runs are drawn" in words(page, "memory")
    assert words(page, "inventory").count(" within margin completed") == 160


def test_the_map_has_an_axis_only_for_settings_that_tell_rows_apart():
    rows = [
        Configuration(configuration_id=f"{w}-{n}-{copy}", workload_id=w, gpu_count=n)
        for w in ("math", "gsm8k")
        for n in (16, 2)
        for copy in "ab"
    ]
    layout = lay_out({row.configuration_id: row for row in rows[::2]})
    assert (layout.rows, layout.columns) == ([("gsm8k",), ("math",)], [("2",), ("16",)])
    repeated = lay_out({row.configuration_id: row for row in rows})
    assert len(set(repeated.cells.values())) == 8


def test_a_long_sweep_is_folded_with_every_configuration_in_its_own_cell():
    rows = {f"c{n}": Configuration(configuration_id="c", gpu_count=n) for n in range(1, 1001)}
    layout = lay_out(rows)
    assert (len(layout.rows), layout.rows[1], layout.cells["c43"]) == (25, ("41 to 80",), (1, 2))
    assert len(set(layout.cells.values())) == 1000


def test_a_measure_is_reported_and_checked(tmp_path):
    folder, program = tmp_path / "$1 and $2", "import time; x = b'x' * 10**8; time.sleep(0.5)"
    arguments = ("--device", "host", "--out", folder, "--", sys.executable, "-c", program)
    peak_mib = rlvram_json("measure", *arguments)["peak_mib"]
    page = page_of(folder, tmp_path)
    assert f"The command peaked at {peak_mib:,.0f} MiB" in words(page)
    assert "$1 and $2" in words(page, "memory")
    with pytest.raises(InputError, match="among the records"):
        page_of(folder, folder / "run")
    (folder / "run" / "log.txt").write_text("edited")
    assert "Audit FAILED" in words(page_of(folder, tmp_path))


@pytest.mark.parametrize(
    "name",
    ["campaign/plan.json", "campaign/claims/new.html", "link.html", "study.json", "campaign"],
)
def test_neither_a_record_nor_a_users_file_is_overwritten(tmp_path, name):
    campaign = compose_campaign(tmp_path)
    (tmp_path / "link.html").symlink_to(campaign / "campaign.json")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=name):
        write_report(open_audited(campaign), tmp_path / name, 0)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("name", ["report.html", "figures/headroom.png"])
def test_a_report_replaces_its_own_files_and_no_page_or_figure_of_the_users(tmp_path, name):
    audited = open_audited(compose_campaign(tmp_path, taken=0))
    report = audited, tmp_path / "report.html", 0, tmp_path / "figures"
    assert write_report(*report) == write_report(*report) != []
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        write_report(*report)
    assert (tmp_path / name).read_text() == "mine"


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    def fail_halfway():
        with replacing(tmp_path / "report.html") as draft:
            draft.write_text("half")
            raise OSError(28, "No space left on device")

    (tmp_path / "report.html").write_text("old")
    with pytest.raises(OSError, match=r"report\.html"):
        fail_halfway()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.browser
def test_in_a_browser_nothing_is_fetched_and_markup_stays_text(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not chromium:
        pytest.skip("needs chromium on the PATH")
    stages = ("$\\frac{$", "</svg><script>", "_阶段\x07")
    working = Script(30000, steps=2, stages=dict.fromkeys(stages, 1.0))
    rows = [{"configuration_id": name, "note": f"<u>{name}</u>"} for name in ("_good", "bad")]
    campaign = compose_campaign(
        tmp_path,
        lambda row, _: FAILING if row["configuration_id"] == "bad" else working,
        configurations=rows,
        rationale="</dd><script>alert(1)</script> {{ 7 * 7 }}",
    )
    out = tmp_path / "new folder" / "report.html"
    rlvram("report", campaign, "--out", out, "--figures", tmp_path / "figures")
    rlvram("report", campaign, FORMAT_1, "--out", both := tmp_path / "both.html")
    requests, complaints = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(offline=True, viewport={"width": 400, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror"):
            page.on(event, lambda complaint: complaints.append(str(complaint)))
        page.goto(out.as_uri())
        assert page.inner_text("h1") == "1 of 2 configurations fits, with 8,912 MiB to spare."
        assert page.locator("script, img, u").count() == 0
        assert MARKUP in page.inner_text("#failures pre")
        assert "<script>alert(1)</script> {{ 7 * 7 }}" in page.inner_text("#provenance")
        drawn = page.locator("svg text").all_text_contents()
        assert {*stages[:2], "_阶段\ufffd", "<u>bad</u>", " _good-seed1"} <= set(drawn)
        assert page.locator("svg[role=img]:visible").count() == 6
        ids = page.evaluate("[...document.querySelectorAll('[id]')].map(each => each.id)")
        assert len(ids) == len(set(ids))
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        page.goto(both.as_uri())
        assert page.locator("script, img, u").count() == 0
        assert "note <u>bad</u>" in page.inner_text("#matches")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        browser.close()
    assert (requests, complaints) == ([out.as_uri(), both.as_uri()], [])
    for path in (tmp_path / "figures").glob("*.svg"):
        ElementTree.parse(path)
