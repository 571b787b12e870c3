"""Write a report, and read its words."""

import html
import re

from rlvram.results.audit.audited_folder import open_audited
from rlvram.results.report.page import write_report


def page_of(folder, tmp_path, traces=1, figures=None):
    write_report(open_audited(folder), tmp_path / "report.html", traces, figures)
    return (tmp_path / "report.html").read_text(encoding="utf-8")


def words(page, section=None):
    pattern = f'<section id="{section}">(.*?)</section>' if section else "<main>(.*)"
    return " ".join(
        html.unescape(re.sub("<[^>]*>", " ", re.search(pattern, page, re.S)[1])).split()
    )
