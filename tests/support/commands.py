"""Runs `jax-ep` as a user would."""

import contextlib
import os
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import jax_ep

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
JAX_EP = [sys.executable, "-m", "jax_ep"]


def environment(**changes):
    """Children import the same jax_ep and helpers as the tests, and choose their own platform."""
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    path = f"{Path(jax_ep.__file__).parents[1]}:{SUPPORT}"
    return env | {"PYTHONPATH": path, "COLUMNS": "200"} | changes


def script(tmp_path, text, name="script.py"):
    (path := tmp_path / name).write_text(text)
    return path


class Job(contextlib.AbstractContextManager):
    """A running command. It marks every process that it leads to, through the environment."""

    def __init__(self, command, *, timeout=240, **env):
        self.output, self._mark = "", uuid.uuid4().hex
        self.process = subprocess.Popen(
            list(map(str, command)),
            env=environment(JAX_EP_TEST_JOB=self._mark, **env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._deadline = threading.Timer(timeout, self.process.terminate)
        self._deadline.start()

    def __exit__(self, *error):
        self._deadline.cancel()
        self.process.terminate()
        self.process.__exit__(*error)

    def read_until(self, text, times=1):
        while self.output.count(text) < times:
            assert self._read_line(), f"{text!r} never came: {self.output[-3000:]}"

    def finish(self, status=0):
        """Returns the output and the errors together."""
        while self._read_line():
            pass
        assert self.process.wait() == status, self.output[-3000:]
        return self.output

    def processes(self):
        """The command of each live process, by id."""
        found = {}
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark.encode() in (path / "environ").read_bytes():
                    found[int(path.name)] = (path / "cmdline").read_bytes()
        return found

    def await_processes(self, is_count, seconds=2):
        """A process is not found while it is in `exec`, since its environment reads as empty."""
        deadline = time.monotonic() + seconds
        while not is_count(len(found := self.processes())):
            assert time.monotonic() < deadline, found
            time.sleep(0.1)

    def assert_nothing_is_left(self, seconds=2):
        self.await_processes(lambda count: count == 0, seconds)

    def _read_line(self):
        line = self.process.stdout.readline()
        print(line, end="", flush=True)  # As it comes, for pytest -s.
        self.output += line
        return line


def run(command, *, status=0, **options):
    """Returns the output and the errors together."""
    with Job(command, **options) as job:
        return job.finish(status)


def start(platform, processes, *arguments, **options):
    where = ["--share-gpu"] if platform == "gpu" else ["--platform", "cpu"]
    options.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    return Job([*JAX_EP, "launch", "-n", processes, *where, *arguments], **options)


def launch(platform, processes, *arguments, status=0, **options):
    with start(platform, processes, *arguments, **options) as job:
        return job.finish(status)
