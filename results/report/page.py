"""The report: one HTML file with no script, and nothing to fetch."""

from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from ...protocols.errors import Problem, refuse
from ...protocols.schema import PROSE_KEYS
from ..audit.audited_folder import AuditedFolder, has_evidence, peak_stage, seen_peak_mib
from ..audit.output_files import destination_problems, file_problems, replacing
from ..audit.summary import Summary
from . import wording
from .failures import group_failures
from .figures.canvas import Gallery, house_style
from .figures.contrasts import draw_pairs, draw_predictions, pairings
from .figures.feasibility import draw_feasibility, lay_out
from .figures.growth import draw_growth, measure_growth
from .figures.headroom import best_first, draw_headroom
from .provenance import provenance, utc
from .run_selection import draw_traces

_SIGNATURE = b'<meta name="generator" content="rlvram">'


def write_report(
    audited: AuditedFolder, out: Path, most_traces: int, figures: Path | None = None
) -> list[Path]:
    """Returns the files of the figures, if `figures` names a folder for them."""
    # Any page may be replaced; a file of another kind only if it is a report.
    problems = file_problems(out, b"" if out.suffix.lower() in (".html", ".htm") else _SIGNATURE)
    if figures and out in (figures, *figures.parents):
        problems.append(Problem("--figures", "is the report's own path.", "give another folder."))
    refuse([*problems, *(destination_problems(figures) if figures else [])])
    gallery = Gallery(audited, keep_files=figures is not None)
    with house_style():
        content = _run_content(gallery, most_traces)
        content |= _campaign_content(gallery, audited.summary) if audited.summary else {}
    page = wording.printable(_templates().get_template("page.html").render(content))
    files = {figures / name: image for name, image in gallery.files.items()} if figures else {}
    for path, whole in ({out: page.encode()} | files).items():
        with replacing(path) as draft:
            draft.write_bytes(whole)
    return list(files)


def _run_content(gallery: Gallery, most_traces: int) -> dict[str, Any]:
    audited = gallery.audited
    deciding, other_seeds = draw_traces(gallery, most_traces)
    growth = measure_growth(audited)
    return {
        "audited": audited,
        "summary": audited.summary,
        "headline": wording.headline(audited),
        "memory": wording.memory(audited),
        "pending": [slot for slot in audited.slots if wording.is_pending(slot)],
        "deciding_runs": deciding,
        "other_runs": other_seeds,
        "traced_count": sum(map(has_evidence, audited.slots)),
        "failures": group_failures(audited),
        "growth": growth,
        "growth_figure": draw_growth(gallery, growth) if growth else None,
        "run_notes": Counter(note for slot in audited.slots for note in set(slot.notes)),
        "provenance": provenance(audited),
    }


def _campaign_content(gallery: Gallery, summary: Summary) -> dict[str, Any]:
    rows, pairs = summary.configurations, pairings(summary.paired_differences)
    layout, protocol = lay_out(summary.plan.configurations), summary.plan.protocol
    by_peak = sorted(summary.slots, key=lambda slot: seen_peak_mib(slot) or 0)
    return {
        "configurations": best_first(rows),
        "label_counts": Counter(row.label for row in rows),
        "peak_stages": {s.configuration_id: peak_stage(s) for s in by_peak if has_evidence(s)},
        "headroom_figure": draw_headroom(gallery, summary),
        "feasibility_figure": draw_feasibility(gallery, layout, rows) if len(rows) > 1 else None,
        "pairs": pairs,
        "pairs_figure": draw_pairs(gallery, pairs) if pairs else None,
        "predictions_figure": draw_predictions(gallery, summary),
        "prose": {key: text for key in PROSE_KEYS if (text := getattr(protocol, key))},
    }


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (wording.number, wording.signed, wording.duration, wording.counted, wording.peak)
    environment.filters |= {function.__name__: function for function in (*filters, utc, peak_stage)}
    environment.globals["LOOKS"] = wording.LOOKS
    return environment
