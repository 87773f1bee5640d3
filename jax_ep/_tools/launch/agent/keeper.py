"""Keeps a host's ranks for as long as the launcher holds our standard input open."""

import contextlib
import json
import math
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from jax_ep._job import addresses

from .gpus import describe_gpus
from .messages import BEAT_SECONDS, decode, encode, pack, unpack
from .mps import shared_gpu
from .private import private_files
from .ranks import POLL_SECONDS, Ranks
from .relay import pieces

_FLUSH_SECONDS = 60.0


class Keeper:
    """The main thread never writes to the launcher, so a dead network cannot block it."""

    def __init__(self) -> None:
        self._orders: queue.Queue[tuple[str, dict[str, Any]]] = queue.Queue()
        self._reports: queue.Queue[bytes | None] = queue.Queue()
        self._writing = threading.Lock()
        self._relays: list[threading.Thread] = []
        self._expiry = math.inf  # When we give a silent launcher up.
        self._dismissed = False
        self._paused: list[str] = []  # The streams that the launcher's reader lags behind.

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._dismiss)
        _in_thread(self._listen)
        reporter = _in_thread(self._report)
        try:
            while order := self._next_order():
                match order:
                    case "settle", setting:
                        _settle(**setting)
                        self._reports.put(encode("answer", **_describe_host()))
                    case "survey", {"name": name}:
                        self._reports.put(encode("answer", routes=addresses.routes(name)))
                    case "start", job:
                        self._keep(**job)
        except (ValueError, OSError) as error:
            self._reports.put(encode("error", text=str(error)))
        self._dismiss()
        self._reports.put(None)
        deadline = time.monotonic() + _FLUSH_SECONDS
        for thread in (*self._relays, reporter):
            thread.join(max(0, deadline - time.monotonic()))

    def _keep(
        self,
        arguments: list[str],
        ranks: list[dict[str, Any]],
        share_gpu: bool,
        coordinator: str,
        files: dict[str, str],
    ) -> None:
        """Each of `files` is a variable, with the text of the file that it is to name."""
        addresses.bypass_proxy(coordinator)
        with contextlib.ExitStack() as stack:
            paths = stack.enter_context(private_files(files))
            # The daemon starts first, so that it is no orphan of ours and is asked to quit.
            shares = stack.enter_context(shared_gpu(len(ranks))) if share_gpu else [{}] * len(ranks)
            processes = Ranks()
            stack.callback(processes.end)
            command = [unpack(each) for each in arguments]
            streams = {}
            for each, share in zip(ranks, shares, strict=True):
                env = each["defaults"] | paths | dict(os.environ) | each["variables"] | share
                streams[each["rank"]] = processes.start(each["rank"], command, env, each["sinks"])
            for rank, named in streams.items():
                self._relays += [_in_thread(self._relay, rank, *item) for item in named.items()]
            while self._is_wanted():
                for rank, state in processes.changes():
                    self._reports.put(encode("state", rank=rank, state=state))
                time.sleep(POLL_SECONDS)

    def _next_order(self) -> tuple[str, dict[str, Any]] | None:
        while self._is_wanted():
            with contextlib.suppress(queue.Empty):
                return self._orders.get(timeout=POLL_SECONDS)
        return None

    def _is_wanted(self) -> bool:
        self._dismissed |= time.monotonic() > self._expiry
        return not self._dismissed

    def _dismiss(self, *_: Any) -> None:
        self._dismissed = True

    def _listen(self) -> None:
        with contextlib.suppress(OSError), open(os.dup(0), "rb") as orders:
            for _, kind, fields in map(decode, orders):
                if kind == "beat":
                    self._expiry = time.monotonic() + fields["patience"]
                elif kind == "pause":
                    self._paused = fields["streams"]
                elif kind:
                    self._orders.put((kind, fields))
        self._dismiss()

    def _report(self) -> None:
        while True:
            try:
                report = self._reports.get(timeout=BEAT_SECONDS)
            except queue.Empty:
                report = encode("beat")
            if report is None:
                return
            self._write(report)

    def _relay(self, rank: int, name: str, stream: IO[bytes]) -> None:
        if name == "notes":
            for line in stream:
                with contextlib.suppress(ValueError):  # Cut short by the rank's death.
                    self._write(encode("state", rank=rank, state=json.loads(line)))
            return
        for piece in pieces(stream.fileno()):
            self._write(encode(name, rank=rank, text=pack(piece)))
            while name in self._paused and not self._dismissed:
                time.sleep(POLL_SECONDS)

    def _write(self, message: bytes) -> None:
        with self._writing, contextlib.suppress(OSError):
            while message:
                message = message[os.write(1, message) :]


def _settle(folder: str, variables: dict[str, str]) -> None:
    os.environb.update({unpack(name): unpack(value) for name, value in variables.items()})
    try:
        os.chdir(unpack(folder))
    except OSError as error:
        raise ValueError(
            f"The folder {os.fsdecode(unpack(folder))} cannot be entered: {error.strerror}. "
            "Every host needs the launcher's working folder at the same path."
        ) from None


def _describe_host() -> dict[str, Any]:
    gpus, cards = describe_gpus()
    client, _, server, _ = (os.environ.get("SSH_CONNECTION", "").split() + [""] * 4)[:4]
    return {
        "gpus": gpus,
        "port": addresses.free_port(),
        "address": server,
        "launcher_address": client,
        "network": _network(),
        "cards": cards,
    }


def _network() -> str:
    """The same text wherever 127.0.0.1 means the same."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _in_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread
