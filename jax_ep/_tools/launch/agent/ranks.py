"""A host's ranks, and every process that they start."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

POLL_SECONDS = 0.02
_KILL_SECONDS = 2.0  # From SIGTERM to SIGKILL. jax.distributed takes SIGTERM as a mere notice.
_DYING_SECONDS = 30.0  # A process with much memory takes a while to go.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)  # Linux only.


class Ranks:
    """Use it from the main thread only."""

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans, even daemons, become our children.
        self._processes: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}

    def start(
        self, rank: int, arguments: Sequence[bytes], env: dict[str, str], sinks: Sequence[int]
    ) -> dict[str, IO[bytes]]:
        """Returns the rank's streams. Output and errors go straight to `sinks`, if any."""
        notes, their_notes = os.pipe()
        stdout, stderr = sinks or (subprocess.PIPE, subprocess.PIPE)
        process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("runner.py"), str(their_notes), *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[their_notes],
            start_new_session=True,
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        os.close(their_notes)
        self._processes[process.pid] = rank, process
        streams = {"stdout": process.stdout, "stderr": process.stderr, "notes": open(notes, "rb")}  # noqa: SIM115
        return {name: stream for name, stream in streams.items() if stream}

    def changes(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Reaps children, and yields the ranks that have stopped, gone on or exited."""
        with contextlib.suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                pid, status = change
                if pid not in self._processes:
                    continue
                rank, process = self._processes[pid]
                if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                    yield rank, {"stopped": os.WIFSTOPPED(status)}
                else:
                    process.returncode = os.waitstatus_to_exitcode(status)
                    del self._processes[pid]
                    yield rank, {"exited": process.returncode}

    def end(self) -> None:
        self._signal(signal.SIGTERM)
        deadline = time.monotonic() + _KILL_SECONDS
        while self._processes and time.monotonic() < deadline:
            self._rest()
        deadline += _DYING_SECONDS
        while self._signal(signal.SIGKILL) and time.monotonic() < deadline:
            self._rest()

    def _signal(self, number: int) -> bool:
        """Whether anything was left."""
        for pid in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, number)
        orphans = _children() - set(self._processes)
        for pid in orphans:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        return bool(self._processes or orphans)

    def _rest(self) -> None:
        time.sleep(POLL_SECONDS)
        list(self.changes())


def _children() -> set[int]:
    children = set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(path.name))
    return children
