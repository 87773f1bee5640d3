"""How the custom calls ask XLA to run other work beside them."""

import contextlib
import contextvars
import os
import re
import warnings
from collections.abc import Iterator

from jax_ep._backends.targets import Phase, Target
from jax_ep._core.jax_compat import OVERLAPS_CUSTOM_CALLS

# XLA schedules from the end of the program, so "delay" moves a call earlier, and "early" later.
_EARLY = {"scheduler_hint": "force_delay"}
_LATE = {"scheduler_hint": "force_early"}
# Marks a collective that needs no work beside it. XLA heeds that hint only with a priority.
SHORT = _EARLY | {"scheduler_delay_priority": "1"}
_COLLECTIVE_STREAM = {"_xla_stream_annotation": "collective"}
_SEVERAL_STREAMS = "xla_gpu_experimental_enable_collective_multi_streaming"

_overlaps = contextvars.ContextVar("jax_ep.overlaps", default=True)


def overlaps() -> bool:
    return _overlaps.get()


@contextlib.contextmanager
def serial() -> Iterator[None]:
    """For comparison: nothing runs beside the calls of groups made inside the block."""
    token = _overlaps.set(False)
    try:
        yield
    finally:
        _overlaps.reset(token)


def annotations(target: Target, overlap: bool) -> dict[str, str]:
    """The frontend attributes of a custom call. A whole call is one that is not in halves."""
    if target.phase is not Phase.BOTH:
        send, receive = (_EARLY, _LATE) if overlap else (_LATE, _EARLY)
        return send if target.phase is Phase.SEND else receive
    if not overlaps_whole_calls(overlap):
        return {}
    # Two whole calls must never run at once, so even the short ones go on the collective stream.
    # XLA assumes that each takes 5 ms, and without the hint would spend work on hiding them.
    return _COLLECTIVE_STREAM | (SHORT if target.is_control else {})


def overlaps_whole_calls(overlap: bool) -> bool:
    return overlap and OVERLAPS_CUSTOM_CALLS and _has_one_collective_stream()


def _has_one_collective_stream() -> bool:
    if several := re.search(
        rf"--{_SEVERAL_STREAMS}(=(true|1))?(\s|$)", os.environ.get("XLA_FLAGS", ""), re.IGNORECASE
    ):
        warnings.warn(
            f"jax_ep's whole calls overlap nothing, because --{_SEVERAL_STREAMS} could run "
            "two of them at once. Take it out of XLA_FLAGS.",
            stacklevel=1,
        )
    return not several
