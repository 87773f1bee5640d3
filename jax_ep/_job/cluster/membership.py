"""A process's rank in a job, and where it meets the others."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from jax_ep._job import addresses

JOIN_SECONDS = 300  # JAX's default.


class Membership(NamedTuple):
    rank: int
    size: int
    local_rank: int | None  # Its GPU. Without one, it takes all that it sees.
    coordinator: str  # HOST:PORT of rank 0.
    one_host: bool = False
    other_host: str | None = None  # One that is not rank 0's, if the starter names any.

    def coordinator_addresses(self) -> tuple[str, str | None]:
        """Where this process reaches the coordinator and, in rank 0, where that listens."""
        if "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:
            return self.coordinator, None
        host, port = addresses.split(self.coordinator)
        assert port
        if self.one_host and not os.environ.get("JAX_COORDINATOR_ADDRESS"):
            host = addresses.LOOPBACK
        routes = _await_routes(host) if self.rank == 0 else addresses.routes(host)
        ends = _outward(routes) or list(routes.values())
        if routes and not (_outward(routes) or self.one_host or addresses.is_loopback(host)):
            # Debian gives a host's own name a loopback address. The other hosts know another.
            ends = _outward(addresses.routes(self.other_host)) if self.other_host else []
            if not ends and self.rank == 0:
                raise RuntimeError(
                    f"Rank 0's host knows its own name, {host}, only as a loopback address, so it "
                    "cannot tell where the other hosts reach it. Give every rank "
                    "JAX_COORDINATOR_ADDRESS=ADDRESS:PORT, with that host's numeric address."
                )
            host = ends[0] if ends else host
        listens = addresses.join(ends[0], port) if self.rank == 0 else None
        return addresses.join(host, port), listens


def coordinator(find: Callable[[int, str | None], str]) -> str:
    """The user's choice, or the result of `find`, which takes a timeout and any chosen port."""
    if not (address := os.environ.get("JAX_COORDINATOR_ADDRESS")):
        found = find(JOIN_SECONDS, os.environ.get("JAX_COORDINATOR_PORT"))
        host, _, port = found.rpartition(":")  # JAX leaves the brackets off an IPv6 address.
        return addresses.join(host.strip("[]"), int(port))
    try:
        if addresses.split(address)[1]:
            return address
    except ValueError:
        pass
    raise ValueError(
        f"JAX_COORDINATOR_ADDRESS is {address!r}, but must be HOST:PORT, with rank 0's host and a "
        "port from 1 to 65535 that is free there."
    )


def _outward(routes: dict[str, str]) -> list[str]:
    return [end for end in routes.values() if not addresses.is_loopback(end)]


def _await_routes(host: str) -> dict[str, str]:
    """A new pod's name takes a while to appear."""
    deadline = time.monotonic() + JOIN_SECONDS
    while not (routes := addresses.routes(host)):
        if time.monotonic() > deadline:
            raise RuntimeError(
                f"Rank 0 found no address for its own host, {host}, in {JOIN_SECONDS} s. Set "
                "JAX_COORDINATOR_ADDRESS=HOST:PORT to where every rank reaches it."
            )
        time.sleep(1)
    return routes
