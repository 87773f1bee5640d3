"""Decides, from what is known of each rank, whether a job has failed and why."""

import dataclasses
import signal
from typing import Any, NamedTuple

from jax_ep._core.config import DEFAULT_TIMEOUT

_GRACE_SECONDS = 2.0  # A kernel's own report names the call too, so it goes first.
_MOST_NAMED = 8
_LONGEST_REASON = 400


class Failure(NamedTuple):
    status: int
    cause: str


@dataclasses.dataclass
class _Rank:
    name: str
    timeout: float | None = None  # Of its newest open group that spans processes.
    joining: bool | None = None  # None until it calls `initialize`.
    stopped_at: float | None = None
    ended_at: float | None = None  # Its program, with status 0. The process may live on.
    exited: bool = False
    why: str = ""  # What it said as it failed.


class Verdict:
    """`whereabouts` has, for each rank, text such as " on node3"."""

    def __init__(self, whereabouts: list[str]) -> None:
        self._ranks = [_Rank(f"rank {rank}{where}") for rank, where in enumerate(whereabouts)]
        self._failures: dict[int, int] = {}  # Each rank's status, in order of arrival.

    @property
    def all_exited(self) -> bool:
        return all(rank.exited for rank in self._ranks)

    @property
    def timeout(self) -> float:
        return self._group_timeout() or DEFAULT_TIMEOUT

    def note(self, now: float, rank: int, state: dict[str, Any]) -> None:
        """The rank itself reports `joining`, `timeout`, `ended` and `why`; its agent, the rest."""
        entry = self._ranks[rank]
        entry.timeout = state.get("timeout", entry.timeout)
        entry.joining = state.get("joining", entry.joining)
        entry.why = entry.why or state.get("why", "").partition("\n")[0][:_LONGEST_REASON]
        entry.exited |= "exited" in state
        if "stopped" in state or entry.exited:
            entry.stopped_at = now if state.get("stopped") else None
        if status := state.get("ended", state.get("exited")):
            self._failures.setdefault(rank, status)
        elif status == 0 and entry.ended_at is None:
            entry.ended_at = now

    def failure(self, now: float) -> Failure | None:
        return self._first_failure() if self._failures else self._overdue(now)

    def _first_failure(self) -> Failure:
        # Peers that lose a rank raise or abort, and news of that may overtake news of the rank.
        killed = (r for r, s in self._failures.items() if s < 0 and s != -signal.SIGABRT)
        rank = next(killed, next(iter(self._failures)))
        status = self._failures[rank]
        how = f"exited with status {status}" if status > 0 else f"got {_signal_name(-status)}"
        cause = f"{self._ranks[rank].name} {how}, so the job was ended."
        others = [each for n, each in enumerate(self._ranks) if n != rank]
        if stopped := [each for each in others if each.stopped_at is not None]:
            cause += f" Before that, {_names(stopped)} had been stopped by a signal."
        if ended := [each for each in others if each.ended_at is not None]:
            cause += f" By then, {_names(ended)} had ended with status 0."
        if why := self._ranks[rank].why:
            cause += f" Its error was: {why}"
        return Failure(status if status > 0 else 128 - status, cause)

    def _overdue(self, now: float) -> Failure | None:
        def over(since: float | None, seconds: float) -> bool:
            return since is not None and now - since > seconds + _GRACE_SECONDS

        running = [rank for rank in self._ranks if rank.ended_at is None]
        ended = [rank for rank in self._ranks if over(rank.ended_at, 0)]
        absent = [rank for rank in ended if rank.joining is None]
        timeout, limit = self.timeout, self._group_timeout()
        if stopped := [rank for rank in self._ranks if over(rank.stopped_at, timeout)]:
            cause = f"{_names(stopped)} stayed stopped by a signal for {timeout:g} s"
        elif absent and any(rank.joining for rank in running):
            cause = f"{_names(absent)} ended with status 0 without calling jax_ep.initialize()"
        elif limit and running and (early := [r for r in ended if over(r.ended_at, limit)]):
            cause = (
                f"{_names(early)} ended with status 0, but {_names(running)} did not follow "
                f"within the group's `timeout` of {limit:g} s"
            )
        else:
            return None
        return Failure(1, f"{cause}, so the job was ended.")

    def _group_timeout(self) -> float | None:
        return max((rank.timeout for rank in self._ranks if rank.timeout), default=None)


def _names(ranks: list[_Rank]) -> str:
    names = ", ".join(rank.name for rank in ranks[:_MOST_NAMED])
    return names + (f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else "")


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")
