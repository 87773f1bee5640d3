"""Prints the manual's tables in Markdown, a row at a time."""

import contextlib
import sys
import time
import traceback
from collections.abc import Iterator

import jax


class Tables:
    """Only a job's first process prints them. Progress and failures go to standard error."""

    def __init__(self) -> None:
        self._failed: list[str] = []
        self._start = time.monotonic()
        self._print(f"\nOn {jax.devices()[0].device_kind}, with jax {jax.__version__}.")

    def begin(self, *titles: str) -> None:
        self._print("")
        self.row(*titles)
        self._print("|---" * len(titles) + "|")

    def row(self, *cells: object) -> None:
        self._print(f"| {' | '.join(map(str, cells))} |")

    @contextlib.contextmanager
    def case(self, name: str) -> Iterator[None]:
        """A failure is reported, and the later cases still run."""
        try:
            yield
        except Exception:
            self._failed.append(name)
            print(f"{name} failed: {traceback.format_exc(limit=-3)}", file=sys.stderr, flush=True)

    def finish(self) -> None:
        if jax.process_index() == 0:
            print(f"That took {time.monotonic() - self._start:.0f} s.", file=sys.stderr, flush=True)
        if self._failed:
            sys.exit(f"These cases failed: {'; '.join(self._failed)}.")

    def _print(self, line: str) -> None:
        if jax.process_index() == 0:
            print(line, flush=True)
