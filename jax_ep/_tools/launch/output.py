"""The launcher's standard output and errors, which all ranks share."""

import collections
import errno
import os
import select
import sys
import threading
import time

_BACKLOG_BYTES = 2**20  # Beyond this, the ranks wait for our reader.
_POLL_SECONDS = 0.02
Source = tuple[int | str, str]  # A rank or a host, and the name of its stream.


class Lines:
    """Merges text that comes in any pieces, so that each line has one source, and its tag.

    After a carriage return the tag comes again, since a progress bar overwrites it.
    """

    def __init__(self) -> None:
        self._open: Source | None = None  # Whose text the last line has, until a newline ends it.
        self._at_margin = True
        self._cut: set[Source] = set()  # Those whose line was ended to make room for another's.

    def merge(self, source: Source, text: bytes) -> bytes:
        merged, tag = [], f"[{source[0]}] ".encode() if source[0] != "" else b""
        for piece in text.splitlines(keepends=True):
            is_blank = not piece.strip(b"\r\n")
            if self._open != source and (piece == b"\r" or (is_blank and source in self._cut)):
                if piece != b"\r":
                    self._cut.remove(source)
                continue
            self._cut.discard(source)
            if self._open not in (None, source):
                assert self._open
                self._cut.add(self._open)
                merged.append(b"\n")
            if self._open != source or (self._at_margin and not is_blank):
                merged.append(tag)
            merged.append(piece)
            self._open = None if piece.endswith(b"\n") else source
            self._at_margin = piece.endswith((b"\r", b"\n"))
        return b"".join(merged)


class _Sink:
    """Only its own thread writes, past Python's buffers, so a full pipe holds up nothing else."""

    def __init__(self, fd: int | None, name: str) -> None:
        self.backlog, self.error = 0, ""
        self._fd, self._name = fd, name
        self._is_terminal = fd is not None and os.isatty(fd)
        self._lines = Lines()
        self._pending: collections.deque[bytes] = collections.deque()
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._run, daemon=True).start()

    def write(self, source: Source, text: bytes) -> None:
        with self._changed:
            self._pending.append(merged := self._lines.merge(source, text))
            self.backlog += len(merged)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._closed)
                if self._closed:
                    return
                text = self._pending.popleft()
            self._deliver(memoryview(text))
            with self._changed:
                self.backlog -= len(text)

    def _deliver(self, text: memoryview) -> None:
        while text and self._fd is not None:
            try:
                text = text[os.write(self._fd, text) :]
            except BlockingIOError:  # Another program that shares it has made it non-blocking.
                ready = select.poll()
                ready.register(self._fd, select.POLLOUT)
                ready.poll()
            except OSError as error:
                # A reader such as `head`, or a terminal, may leave. The job goes on without it.
                if error.errno != errno.EPIPE and not self._is_terminal:
                    self.error = f"{self._name} could not be written ({error.strerror})"
                self._fd = None


class Output:
    """No call but `drain` waits."""

    def __init__(self) -> None:
        out, err = (1 if sys.__stdout__ else None), (2 if sys.__stderr__ else None)
        self._sinks = {"stdout": _Sink(out, "standard output")}
        shared = out and err and os.path.sameopenfile(out, err)
        self._sinks["stderr"] = self._sinks["stdout"] if shared else _Sink(err, "standard error")

    def write(self, tag: int | str, stream: str, text: bytes) -> None:
        self._sinks[stream].write((tag, stream), text)

    def say(self, message: str) -> None:
        self.write("", "stderr", f"jax-ep: {message}\n".encode(errors="backslashreplace"))

    @property
    def congested(self) -> list[str]:
        return [name for name, sink in self._sinks.items() if sink.backlog > _BACKLOG_BYTES]

    @property
    def error(self) -> str:
        """Why text was lost, if any was."""
        return next((sink.error for sink in self._sinks.values() if sink.error), "")

    def drain(self, seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while any(sink.backlog for sink in self._sinks.values()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        for sink in self._sinks.values():
            sink.close()
