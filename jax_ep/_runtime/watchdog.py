"""Ends the process when a kernel has given up.

A replayed CUDA graph runs no host code, so nothing else could raise the error. Going on would only
compute with poisoned results while the other ranks wait.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time

from jax_ep._job.launcher_notes import tell_launcher
from jax_ep._runtime import extension

_PERIOD_SECONDS = 0.05
_reporting = threading.Lock()


@functools.cache
def start() -> None:
    threading.Thread(target=_watch, name="jax_ep watchdog", daemon=True).start()
    atexit.register(exit_on_fault)  # A fault in the last call must not end in exit status 0.


def exit_on_fault() -> None:
    faults = extension.load().all_faults()
    if not faults:
        return
    with _reporting:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        with contextlib.suppress(OSError):
            os.write(2, "".join(f"jax_ep: {fault}\n" for fault in faults).encode())
        # Peers may fail for the loss of this process before it has finished exiting.
        tell_launcher(ended=1, why=faults[0])
        os._exit(1)


def _watch() -> None:
    while True:
        time.sleep(_PERIOD_SECONDS)
        exit_on_fault()
