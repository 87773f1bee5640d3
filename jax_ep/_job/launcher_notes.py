"""Reports a rank's state to `jax-ep launch`."""

import contextlib
import json
import os
from typing import Any

from jax_ep._job.state import THIS_JOB

_NOTES = "JAX_EP_NOTES"


def tell_launcher(**state: Any) -> None:
    """See `Verdict.note`. It does nothing unless `jax-ep launch` started this very process."""
    pid, _, notes = os.environ.get(_NOTES, "").partition(" ")
    if pid == str(os.getpid()):
        with contextlib.suppress(OSError):
            os.write(int(notes), json.dumps(state).encode() + b"\n")


class Deadline:
    """The launcher holds the ranks to the newest deadline that has not been lifted."""

    def __init__(self, seconds: float) -> None:
        THIS_JOB.deadlines[self] = float(seconds)
        tell_launcher(timeout=float(seconds))

    def lift(self) -> None:
        THIS_JOB.deadlines.pop(self, None)
        tell_launcher(timeout=next(reversed(THIS_JOB.deadlines.values()), None))
