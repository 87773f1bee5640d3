"""A client of PMI-1, by which the launchers of MPICH and Intel MPI serve their ranks."""

import atexit
import contextlib
import os
import select
import socket
import sys

from jax_ep._job.cluster.membership import JOIN_SECONDS


def is_offered() -> bool:
    return "PMI_FD" in os.environ or "PMI_PORT" in os.environ


class Client:
    """It leaves the connection open, so that the program can still start MPI."""

    def __init__(self) -> None:
        env = os.environ
        if "PMI_FD" in env:
            self._fd = int(env["PMI_FD"])
            self.rank, self.size = int(env["PMI_RANK"]), int(env["PMI_SIZE"])
            socket.socket(fileno=self._fd).detach()  # Raises unless it is still a socket.
        else:
            host, _, port = env["PMI_PORT"].rpartition(":")
            self._fd = socket.create_connection((host, int(port))).detach()
            self._ask(f"cmd=initack pmiid={env['PMI_ID']}")
            told = self._read() | self._read() | self._read()
            self.rank, self.size = int(told["rank"]), int(told["size"])
        self._ask("cmd=init pmi_version=1 pmi_subversion=1")
        self._store = self._ask("cmd=get_my_kvsname")["kvsname"]
        atexit.register(self._finish, os.getpid())

    def put(self, key: str, value: str) -> None:
        self._ask(f"cmd=put kvsname={self._store} key=jax_ep-{key} value={value}")

    def barrier(self) -> None:
        """Makes every rank's puts visible."""
        self._ask("cmd=barrier_in")

    def get(self, key: str) -> str:
        return self._ask(f"cmd=get kvsname={self._store} key=jax_ep-{key}")["value"]

    def _finish(self, pid: int) -> None:
        """The launcher ends the job if a rank leaves without this. MPI says it for itself."""
        if pid == os.getpid() and "mpi4py.MPI" not in sys.modules:
            with contextlib.suppress(OSError):
                self._ask("cmd=finalize")

    def _ask(self, request: str) -> dict[str, str]:
        os.write(self._fd, request.encode() + b"\n")
        reply = self._read()
        if reply.get("rc", "0") != "0":
            raise ConnectionError(f"it answered `{request}` with {reply}")
        return reply

    def _read(self) -> dict[str, str]:
        line, ready = b"", select.poll()
        ready.register(self._fd, select.POLLIN)
        while not line.endswith(b"\n"):
            if not ready.poll(JOIN_SECONDS * 1000):
                raise TimeoutError(f"not every rank came in {JOIN_SECONDS} s")
            if not (byte := os.read(self._fd, 1)):
                raise ConnectionError("it closed the connection")
            line += byte
        return dict(word.partition("=")[::2] for word in line.decode().split())
