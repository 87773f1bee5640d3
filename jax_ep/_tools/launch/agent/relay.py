"""Reads a rank's output in pieces that are worth passing on."""

import os
import select
import time
from collections.abc import Iterator

_LONGEST_PIECE = 2**20
_LINE_SECONDS = 1.0  # For the rest of a line, so that other ranks' lines seldom cut it.
_BAR_SECONDS = 0.05  # The same after a carriage return, since no rest is likely to come.


def pieces(fd: int) -> Iterator[bytes]:
    """Yields whole lines at once, and an unfinished one after a moment. The last gets a newline."""
    ready = select.poll()
    ready.register(fd, select.POLLIN)
    held, due, last = b"", 0.0, b"\n"
    while True:
        if not held or ready.poll(max(0, due - time.monotonic()) * 1000):
            if not (text := os.read(fd, 2**16)):
                break
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            if end:
                yield held + text[:end]
                held, last = b"", text[end - 1 : end]
            if not held:
                due = time.monotonic() + (_BAR_SECONDS if last == b"\r" else _LINE_SECONDS)
            held += text[end:]
        if held and (time.monotonic() >= due or len(held) >= _LONGEST_PIECE):
            yield held
            held, last = b"", held[-1:]
    if held or last != b"\n":
        yield held + b"\n"
