"""What the ranks of test_nvshmem.py's jobs do. Usage: nvshmem_scripts.py FUNCTION [ARGUMENT]..."""

import os
import socket
import sys
import threading

import jax
from harness import Ranks
from scripts import SMALL, _check_layer

import jax_ep
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension
from jax_ep._runtime.windows.deadline import within_deadline


def report(attempt):
    try:
        print(f"returned: {attempt()}")
    except (RuntimeError, TimeoutError) as error:
        print(f"{type(error).__name__}: {error}")


def pose_as_hosts(processes_per_host):
    socket.gethostname = lambda: f"host{jax.process_index() // processes_per_host}"


def calls_with_deadlines():
    def fail():
        raise RuntimeError("no transport")

    hosts, me, hang = {0: "alpha", 1: "beta"}, jax.process_index(), threading.Event().wait
    for calls in ([list, dict], [fail, fail], [list, hang], [hang, fail]):
        report(lambda call=calls[me]: within_deadline(Rendezvous(60), hosts, 0.5, "start", call))


def use_another_version():
    with Ranks(2) as ranks:
        _check_layer(ranks, ranks.group(**SMALL))
        report(lambda: ranks.group(**SMALL, ranks_per_node=1))
        _check_layer(ranks, ranks.group(**SMALL, ranks_per_node=1, backend="auto"))


def have_no_path_between_hosts():
    pose_as_hosts(2)
    with Ranks(2) as within, Ranks(4) as across:
        for _ in range(2):
            group = within.group(**SMALL)
            _check_layer(within, group)
            print(f"{group.backend} by {group.transport}")
            report(lambda: across.group(**SMALL))


def never_join():
    pose_as_hosts(1)
    if jax.process_index() == 1:
        extension.load().heap_join = lambda *_: threading.Event().wait()
    with Ranks(2) as ranks:
        report(lambda: ranks.group(**SMALL, backend="auto", timeout=3))


def start_on_a_full_gpu(free_mib):
    native, windows = extension.load(), []
    with Ranks(2) as ranks:
        _check_layer(ranks, ranks.group(**SMALL, backend="xla"))  # XLA and NCCL take their memory.
        ranks.meet("fill the GPU")
        if jax.process_index() == 0:
            spare = native.describe_device(0).free_bytes - int(free_mib) * 2**20
            windows.append(native.allocate_window(0, spare))
        report(lambda: ranks.group(**SMALL, ranks_per_node=1))
        group = ranks.group(**SMALL, ranks_per_node=1, backend="auto")
        for window in windows:
            native.free_window(0, window)
        ranks.meet("empty the GPU")
        _check_layer(ranks, group)


def rest():
    with Ranks(2) as ranks:
        group = ranks.group(**SMALL, ranks_per_node=1)
        _check_layer(ranks, group)
        ranks.meet("rest")
        before = os.times()
        threading.Event().wait(1)
        print(f"busy cores: {round(sum(os.times()[:2]) - sum(before[:2]))}")


if __name__ == "__main__":
    jax_ep.initialize()
    globals()[sys.argv[1]](*sys.argv[2:])
