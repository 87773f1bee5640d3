"""What a check has to say."""

import enum
from collections.abc import Iterable
from typing import NamedTuple


class Level(enum.IntEnum):
    OK = 0
    NOTE = 1  # Harmless in this job.
    WARNING = 2  # It costs speed, or may be why something else fails.
    ERROR = 3  # It stops the kernels, or spoils their results.


class Finding(NamedTuple):
    level: Level
    topic: str
    text: str
    remedy: str = ""


def as_notes(findings: Iterable[Finding]) -> list[Finding]:
    """For problems that this job does not meet."""
    return [each._replace(level=min(each.level, Level.NOTE)) for each in findings]


def some(names: Iterable[object], most: int = 8) -> str:
    first, rest = (listed := list(map(str, names)))[:most], len(listed) - most
    return ", ".join(first) + (f" and {rest} more" if rest > 0 else "")
