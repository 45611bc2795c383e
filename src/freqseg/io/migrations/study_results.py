"""Migrations of a study's `results.json`."""

import re
from typing import Any


def upgrade_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has one unit for each table and one scale for the study, and its errors hold directories."""
    for table in content["tables"]:
        table["scale"] = content["scale"]
        for column in table["columns"]:
            column["units"] = table["units"]
    for failure in content["failures"]:
        failure["error"] = re.sub(r"(?<![\w.])(?:[A-Za-z]:)?[/\\](?:[^/\\\s]+[/\\])+", "", failure["error"])
    return content
