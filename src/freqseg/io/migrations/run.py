"""Upgrades of `run.json`."""

from typing import Any


def separate_data_location(content: dict[str, Any]) -> dict[str, Any]:
    """1 to 2: move every path into `legacy_location`, which is read but never written again."""
    cases = content.pop("held_out", [])
    content["legacy_location"] = {"paths": [content.pop("data")], "cases": cases}
    content["held_out"] = [{"name": case["name"], "site": case.get("site")} for case in cases]
    return content
