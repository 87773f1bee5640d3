"""Runs the ranks, relays their output, and ends them all when one fails."""

import contextlib
import ctypes
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

_OWN_EXIT_SECONDS = 1.0  # For the other ranks to report the same failure themselves.
_KILL_SECONDS = 2.0  # From SIGTERM to SIGKILL. jax.distributed takes SIGTERM as a mere notice.
_PR_SET_PDEATHSIG = 1
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_printing = threading.Lock()


@contextlib.contextmanager
def signals_as_exceptions() -> Iterator[None]:
    """The first signal unwinds the stack. Later ones cannot interrupt the clean-up."""

    def leave(number: int, _: Any) -> None:
        for each in before:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    heeded = [each for each in _ENDING_SIGNALS if signal.getsignal(each) is not signal.SIG_IGN]
    before = {each: signal.signal(each, leave) for each in heeded}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def supervise(
    command: Sequence[str], environments: list[dict[str, str]], *, tag_first: bool
) -> int:
    """Returns 0, or the status of the first rank to fail."""
    ranks: list[subprocess.Popen[bytes]] = []
    relays: list[threading.Thread] = []
    exits: queue.Queue[tuple[int, int]] = queue.Queue()
    try:
        for rank, environment in enumerate(environments):
            ranks.append(_start(command, environment, piped=rank > 0 or tag_first))
        for rank, process in enumerate(ranks):
            _in_thread(lambda rank, process: exits.put((rank, process.wait())), rank, process)
            for source, sink in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
                if source:
                    relays.append(_in_thread(_relay, source, sink, f"[{rank}] ".encode()))
        rank, status = next((e for e in (exits.get() for _ in ranks) if e[1]), (0, 0))
        _wait_for_all(ranks, _OWN_EXIT_SECONDS)
    finally:
        _end(ranks)
        for relay in relays:
            relay.join(_KILL_SECONDS)
    if status:
        how = (
            f"exited with status {status}" if status > 0 else f"got {signal.Signals(-status).name}"
        )
        print(f"jax-ep: rank {rank} {how}, so the job was ended.", file=sys.stderr)
    return status if status >= 0 else 128 - status


def _start(command: Sequence[str], env: dict[str, str], *, piped: bool) -> subprocess.Popen[bytes]:
    prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Linux only.
    output = subprocess.PIPE if piped else None
    return subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,  # So that a rank's own children can be ended with it.
        preexec_fn=prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)),
    )


def _in_thread(target: Any, *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _relay(source: IO[bytes], sink: Any, tag: bytes) -> None:
    with source:
        for line in source:
            # If nobody reads our output any more, a rank must still not block on its own.
            with _printing, contextlib.suppress(OSError):
                sink.buffer.write(tag + line.removesuffix(b"\n") + b"\n")
                sink.buffer.flush()


def _wait_for_all(ranks: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for process in ranks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))


def _end(ranks: list[subprocess.Popen[bytes]]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
        _wait_for_all(ranks, _KILL_SECONDS)
