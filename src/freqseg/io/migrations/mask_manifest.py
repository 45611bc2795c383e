"""Migrations of `.freqseg-masks.json`."""

import re
from typing import Any

_DIRECTORIES = re.compile(r"\S*[/\\](.*[/\\])?")


def add_sources(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 recorded no scan digests, and kept source directories in its messages."""
    rows = content.get("trust", {})
    for row in rows.values():
        row["reasons"] = _DIRECTORIES.sub("", row["reasons"] or "")
    return content | {
        "sources": {name: None for name, row in rows.items() if row["mask"]},
        "trust": {name if row["mask"] else f"failed/{name}": row for name, row in rows.items()},
    }
