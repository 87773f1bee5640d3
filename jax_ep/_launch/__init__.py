"""Starts the processes of a job, on this machine or on others over ssh."""

import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Sequence

from jax_ep._launch import placement
from jax_ep._launch.hosts import Host
from jax_ep._launch.placement import Platform
from jax_ep._launch.supervisor import Supervisor, signals_as_exceptions
from jax_ep._launch.verdict import Verdict

__all__ = ["Platform", "launch"]


def launch(
    arguments: Sequence[str],
    num_processes: int | None,
    *,
    platform: Platform | None = None,
    share_gpu: bool = False,
    tag_first: bool = True,
    hosts: Sequence[Host] = (),
    ssh: Sequence[str] = ("ssh",),
    env: Sequence[str] = (),
    coordinator: str | None = None,
) -> int:
    """Runs Python with `arguments` in each process, and returns the job's exit status.

    Without `tag_first`, rank 0 writes straight to our own output, if it runs on this machine.
    """
    hosts = hosts or [Host("localhost", num_processes)]
    _check(hosts, ssh, platform, share_gpu)
    variables = placement.forwarded_variables(env)
    with signals_as_exceptions(), contextlib.ExitStack() as stack:
        sinks = [] if tag_first or not hosts[0].is_local else [os.dup(1), os.dup(2)]
        for sink in sinks:
            stack.callback(os.close, sink)
        supervisor = Supervisor()
        stack.callback(supervisor.end)
        offers = supervisor.connect(hosts, ssh, os.getcwd(), variables, sinks)

        platform = placement.choose_platform(platform, offers, share_gpu)
        gpu_each = platform is Platform.GPU and not share_gpu
        counts = placement.count_ranks(offers, num_processes, gpu_each=gpu_each)
        supervisor.keep(len(counts))
        offers = offers[: len(counts)]
        address = placement.coordinator_address(offers, coordinator)
        defaults = placement.default_variables(platform, len(counts))
        ranks = (
            {"rank": rank, "defaults": defaults, "variables": own, "sinks": [] if rank else sinks}
            for rank, own in enumerate(placement.rank_variables(platform, counts, address))
        )
        places = []
        for link, offer, count in zip(supervisor.links, offers, counts, strict=True):
            link.start(arguments, list(itertools.islice(ranks, count)), share_gpu)
            places += [offer.where] * count
        failure = supervisor.watch(Verdict(places))
    if failure:
        print(f"jax-ep: {failure.cause}", file=sys.stderr)
    return failure.status if failure else 0


def _check(
    hosts: Sequence[Host], ssh: Sequence[str], platform: Platform | None, share_gpu: bool
) -> None:
    if share_gpu and platform is Platform.CPU:
        raise ValueError("--share-gpu needs a GPU, but --platform is cpu. Drop one of them.")
    if share_gpu and len(hosts) > 1:
        raise ValueError(f"--share-gpu is for one host, but {len(hosts)} are named. Name one.")
    if not all(host.is_local for host in hosts) and not (ssh and shutil.which(ssh[0])):
        raise ValueError(
            f"There is no program {' '.join(ssh[:1])!r} to reach other hosts with. "
            "Install OpenSSH's client, or name one with --ssh."
        )
