"""Turn a protocol that rlvram has put together into a checked plan."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .load import plan_from_content
from .plan import Plan


def plan_from_document(document: Mapping[str, Any], path: Path) -> Plan:
    """Check a protocol that is to be stored at `path`. The plan's `content` is the file's JSON."""
    stated = {key: value for key, value in document.items() if value not in (None, {})}
    text = json.dumps(stated, indent=2, ensure_ascii=False) + "\n"
    # A file name that is not UTF-8 holds surrogates, which this writes as JSON's own escapes.
    return plan_from_content(text.encode(errors="backslashreplace"), path)
