"""Puts a deadline on NVSHMEM's collective calls, which would wait for a peer for ever."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from jax_ep._job.rendezvous import Rendezvous

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 5  # Once a process has failed, for the others to fail as well.
_NAMED_HOSTS = 16


def within_deadline(
    rendezvous: Rendezvous,
    hosts: dict[int, str],
    timeout: float,
    purpose: str,
    call: Callable[[], Any],
) -> Any:
    """Returns this process's result of `call`. If that fails or hangs in any, this raises in all.

    A hang is a TimeoutError, which no caller should survive: the call cannot be stopped.
    """
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=f"jax_ep: {purpose}", daemon=True)
    thread.start()
    deadline = time.monotonic() + timeout
    while True:
        thread.join(min(_POLL_SECONDS, timeout / 4))
        done = outcome.done()
        error = done and outcome.exception() and str(outcome.exception())
        reports = rendezvous.gather(purpose, (done, error, time.monotonic() > deadline))
        stuck = [process for process, (done, _, _) in reports.items() if not done]
        errors = {process: error for process, (_, error, _) in reports.items() if error}
        if not stuck and not errors:
            return outcome.result()
        failure = errors and f"On {_name(errors, hosts)}: {errors[min(errors)]}"
        if not stuck:
            raise RuntimeError(failure)
        if any(is_late for _, _, is_late in reports.values()):
            cause = failure or (
                f"It had {timeout:g} s. The hosts may have no path to each other, by TCP or by "
                "RDMA: name their common interface in NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME, and see "
                "where NVSHMEM_DEBUG=INFO stops."
            )
            raise TimeoutError(f"{_name(stuck, hosts)} did not {purpose}. {cause}")
        if errors:
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)


def _name(processes: Iterable[int], hosts: dict[int, str]) -> str:
    by_host = defaultdict(list)
    for process in processes:
        by_host[hosts[process]].append(process)
    names = [f"{host} (processes {own})" for host, own in by_host.items()]
    rest = len(names) - _NAMED_HOSTS
    return ", ".join(names[:_NAMED_HOSTS]) + (f" and {rest} more hosts" if rest > 0 else "")
