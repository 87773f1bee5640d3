"""Runs `jax-ep` as a user would."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import jax_ep

TESTS = Path(__file__).parent
JAX_EP = [sys.executable, "-m", "jax_ep"]


def environment(**changes):
    """Children import the same jax_ep as the tests, and choose their own platform."""
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    return env | {"PYTHONPATH": str(Path(jax_ep.__file__).parents[1]), "COLUMNS": "200"} | changes


def run(command, *, status=0, timeout=240, **env):
    """Returns the output and the errors together."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment(**env), **options) as process:
        # Terminated and not killed, so that the launcher stops its MPS daemon.
        deadline = threading.Timer(timeout, process.terminate)
        deadline.start()
        output = ""
        try:
            for line in process.stdout:
                print(line, end="", flush=True)  # As it comes, for pytest -s.
                output += line
        except BaseException:
            process.terminate()
            raise
        finally:
            deadline.cancel()
    assert process.returncode == status, output[-3000:]
    return output


def launch(platform, processes, *arguments, **options):
    where = ["--share-gpu"] if platform == "gpu" else ["--platform", "cpu"]
    options.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    return run([*JAX_EP, "launch", "-n", processes, *where, *arguments], **options)
