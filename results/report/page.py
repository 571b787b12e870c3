"""The report: one HTML file with no script, and nothing to fetch."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from ...protocols.counts import counted
from ...protocols.errors import Problem, refuse
from ...protocols.schema import PROSE_KEYS
from ...protocols.secrets import hidden
from ..audit.audited_folder import AuditedFolder, has_evidence, peak_stage, seen_peak_mib
from ..audit.output_files import destination_problems, file_problems, replacing
from ..audit.summary import Summary
from ..search.answer import Answer
from . import wording
from .failures import group_failures
from .figures import canvas
from .figures.canvas import Gallery, house_style
from .figures.contrasts import draw_pairs, draw_predictions, pairings
from .figures.feasibility import draw_feasibility, lay_out
from .figures.growth import draw_growth, measure_content, measure_growth
from .figures.headroom import best_first, draw_headroom, draw_speed
from .figures.sizes import draw_sizes
from .figures.timeline import draw_traces
from .provenance import provenance, utc
from .search.candidates import STANDINGS, tried_candidates, untried_counts
from .search.runs import search_runs
from .search.sizes import size_curves
from .search.story import tell
from .side_by_side import conditions, match_configurations

_SIGNATURE = b'<meta name="generator" content="rlvram">'


def write_report(
    audited: AuditedFolder, out: Path, most_traces: int, figures: Path | None = None
) -> list[Path]:
    """Write the page for one folder. Returns the figures' files, if `figures` names a folder."""
    _check_destinations(out, figures)
    gallery = Gallery(audited, keep_files=figures is not None)
    with house_style():
        content = _run_content(gallery, most_traces)
        summary = audited.summary
        content |= _campaign_content(gallery, summary) if summary else measure_content(audited)
    return _write(out, "page.html", content, figures, gallery.files)


def write_side_by_side(
    folders: Sequence[AuditedFolder], out: Path, figures: Path | None = None
) -> list[Path]:
    """One page for several campaigns. Each figure's name starts with its campaign's number."""
    _check_destinations(out, figures)
    columns, images = [], dict[str, bytes]()
    for number, audited in enumerate(folders, 1):
        gallery = Gallery(audited, keep_files=figures is not None, prefix=f"{number}-")
        with house_style():
            columns.append({"number": number, **_column_content(gallery, folders)})
        images |= gallery.files
    content = {
        "headline": wording.side_by_side_headline(folders),
        "columns": columns,
        "matches": match_configurations(folders),
    }
    return _write(out, "side_by_side.html", content, figures, images)


def _check_destinations(out: Path, figures: Path | None) -> None:
    problems = file_problems(out, _SIGNATURE)
    if figures and out in (figures, *figures.parents):
        problems.append(Problem("--figures", "is the report's own path.", "give another folder."))
    refuse([*problems, *(destination_problems(figures) if figures else [])])


def _write(
    out: Path,
    template: str,
    content: dict[str, Any],
    figures: Path | None,
    images: dict[str, bytes],
) -> list[Path]:
    page = wording.printable(_templates().get_template(template).render(content))
    files = {figures / name: image for name, image in images.items()} if figures else {}
    refuse(problem for path in files for problem in file_problems(path, canvas.SIGNATURE))
    for path, whole in ({out: page.encode()} | files).items():
        with replacing(path) as draft:
            draft.write_bytes(whole)
    return list(files)


def _column_content(gallery: Gallery, folders: Sequence[AuditedFolder]) -> dict[str, Any]:
    audited, summary = gallery.audited, gallery.audited.summary
    if summary:
        figures = [draw_headroom(gallery, summary), draw_speed(gallery, summary)]
    else:
        figures = [run.figure for run in draw_traces(gallery, 1)[0]]
    follows = summary and summary.plan.protocol.follows_protocol_sha256
    hashes = (other.summary and other.summary.plan.protocol_sha256 for other in folders)
    return {
        "audited": audited,
        "headline": wording.headline(audited),
        "memory": wording.memory(audited),
        "pending": _pending_count(audited),
        "follows": follows,
        "parents": [number for number, each in enumerate(hashes, 1) if each and each == follows],
        "conditions": conditions(audited),
        "figures": list(filter(None, figures)),
    }


def _pending_count(audited: AuditedFolder) -> int:
    """The runs without a result. Of a search, only the one that it wants next is sure to come."""
    if audited.summary and audited.summary.answer:
        return int(not audited.summary.answer.finished)
    return sum(map(wording.is_pending, audited.slots))


def _run_content(gallery: Gallery, most_traces: int) -> dict[str, Any]:
    audited = gallery.audited
    deciding, other_seeds = draw_traces(gallery, most_traces)
    growth = measure_growth(audited)
    return {
        "audited": audited,
        "summary": audited.summary,
        "headline": wording.headline(audited),
        "memory": wording.memory(audited),
        "pending": [slot for slot in audited.slots if audited.summary and wording.is_pending(slot)],
        "deciding_runs": deciding,
        "other_runs": other_seeds,
        "traced_count": sum(map(has_evidence, audited.slots)),
        "failures": group_failures(audited),
        "growth": growth,
        "growth_figure": draw_growth(gallery, growth) if growth else None,
        "growing_stages": [
            (run.slot, *pair) for run in growth for pair in run.growing_stages.items()
        ],
        "outlook": None,
        "latest_steps": [],
        "run_notes": Counter(note for slot in audited.slots for note in set(slot.notes)),
        "provenance": provenance(audited),
    }


def _campaign_content(gallery: Gallery, summary: Summary) -> dict[str, Any]:
    rows, pairs = summary.configurations, pairings(summary.paired_differences)
    layout, protocol = lay_out(summary.plan.configurations), summary.plan.protocol
    by_peak = sorted(summary.slots, key=lambda slot: seen_peak_mib(slot) or 0)
    has_speed = any(slot.step_seconds for slot in summary.slots)
    tokens = ["#tokens/s"] if any(slot.tokens_per_second for slot in summary.slots) else []
    has_map = len(rows) > 1 and not summary.answer  # a search leaves most candidates unlabelled
    return {
        **(_search_content(gallery, summary, summary.answer) if summary.answer else {}),
        "configurations": best_first(rows),
        "label_counts": Counter(row.label for row in rows),
        "inventory": sorted(summary.slots, key=lambda slot: (slot.configuration_id, slot.seed)),
        "speed_headings": [*tokens, "#step, s"] if has_speed else [],
        "speed_figure": draw_speed(gallery, summary),
        "peak_stages": {s.configuration_id: peak_stage(s) for s in by_peak if has_evidence(s)},
        "peak_places": {
            slot.configuration_id: wording.peak_place(gallery.audited, slot)
            for slot in by_peak
            if has_evidence(slot)
        },
        "headroom_figure": draw_headroom(gallery, summary),
        "feasibility_figure": draw_feasibility(gallery, layout, rows) if has_map else None,
        "pairs": pairs,
        "pairs_figure": draw_pairs(gallery, pairs) if pairs else None,
        "predictions_figure": draw_predictions(gallery, summary),
        "prose": {key: text for key in PROSE_KEYS if (text := getattr(protocol, key))},
    }


def _search_content(gallery: Gallery, summary: Summary, answer: Answer) -> dict[str, Any]:
    curves = size_curves(summary)
    return {
        "story": tell(summary, answer, most_names=20),
        "curves": curves,
        "size_figures": draw_sizes(gallery, curves),
        "runs": search_runs(summary),
        "tried": tried_candidates(summary),
        "untried": untried_counts(summary),
    }


def _without_secrets(value: object) -> object:
    """Hide secrets in a template's value. Markup is a figure, or text already cleaned here."""
    return hidden(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_without_secrets,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (
        *(wording.number, wording.signed, wording.duration, counted, wording.peak),
        *(wording.rate, wording.speed, wording.room),
    )
    environment.filters |= {function.__name__: function for function in (*filters, utc, peak_stage)}
    environment.globals |= {"LOOKS": wording.LOOKS, "STANDINGS": STANDINGS}
    environment.globals["peak_place"] = wording.peak_place
    return environment
