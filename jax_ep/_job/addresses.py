"""Network addresses. The launcher's agents load this too, so it uses only the standard library."""

import contextlib
import ipaddress
import os
import re
import socket

LOOPBACK = "127.0.0.1"
_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")


def split(address: str) -> tuple[str, int | None]:
    """The host and any port of "a", "a:7", "fd00::1" or "[fd00::1]:7"."""
    found = re.fullmatch(r"(?:\[(.+)\]|(\w[\w.-]*))(?::(\d{1,5}))?", address, re.ASCII)
    host, port = (found[1] or found[2], found[3]) if found else (address, None)
    if not ((found and found[2]) or is_numeric(host)) or (port and not 0 < int(port) < 2**16):
        raise ValueError(f"{address!r} is not HOST or HOST:PORT, with a port from 1 to 65535")
    return host, int(port) if port else None


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_numeric(host: str) -> bool:
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return True
    return False


def is_loopback(host: str) -> bool:
    if is_numeric(host):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def routes(host: str) -> dict[str, str]:
    """Each address of `host` that has a route from here, IPv4 first, with our end of that route.

    Our end is the address itself if this machine has it. Nothing is sent to the host.
    """
    try:
        found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return {}
    ends = {}
    for family, kind, _, _, target in sorted(found, key=lambda each: each[0] != socket.AF_INET):
        address = str(target[0])
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            ends[address] = probe.getsockname()[0]
        # The route to a secondary address of ours starts at the primary one.
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.bind((address, 0, *target[2:]))
            ends[address] = address
    return ends


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def bypass_proxy(host: str) -> None:
    """gRPC would send even a connection to 127.0.0.1 through a proxy. Other hosts keep theirs."""
    if any(map(os.environ.get, _PROXIES)):
        # gRPC reads `no_proxy` only while its own variable is unset.
        direct = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", ""))  # noqa: SIM112
        names = [name for name in direct.split(",") if name and name != host]
        os.environ["no_grpc_proxy"] = ",".join([*names, host])  # noqa: SIM112
