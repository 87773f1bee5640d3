"""Lists of hosts as Slurm writes them: "node[01-04,07],rack[1-2]n[1-8]"."""

import re
from collections.abc import Iterator

_BRACKETS = re.compile(r"\[([^\[\]:]*)\]")  # With a colon, they hold an IPv6 address.


def split(text: str) -> list[str]:
    """At the commas outside brackets."""
    entries = re.findall(r"(?:\[[^\[\]]*\]|[^,])+", text)
    return [entry.strip() for entry in entries if entry.strip()]


def expand(entry: str) -> Iterator[str]:
    """Each name, lazily, since a slip of the hand can ask for billions."""
    if not (brackets := _BRACKETS.search(entry)):
        yield entry
        return
    head, tail = entry[: brackets.start()], entry[brackets.end() :]
    for part in brackets[1].split(","):
        ends = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part.strip(), re.ASCII)
        if not ends or int(ends[1]) > int(ends[2] or ends[1]):
            raise ValueError(f"{brackets[0]!r} is not a list of rising ranges, such as [01-04,07]")
        for number in range(int(ends[1]), int(ends[2] or ends[1]) + 1):
            for rest in expand(tail):
                yield f"{head}{number:0{len(ends[1])}}{rest}"
