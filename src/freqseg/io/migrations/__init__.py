"""Upgrades of stored formats: one module for each format, one function for each version step.

A migration works on plain JSON values, never on the classes, so that it stays valid when they change.
"""

from collections.abc import Callable
from typing import Any

type Migration = Callable[[dict[str, Any]], dict[str, Any]]
