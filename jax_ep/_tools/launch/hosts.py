"""Reads lists of hosts."""

import itertools
import re
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jax_ep._job import addresses, hostlist

_NAME = re.compile(r"(\w[\w.-]*@)?(\w[\w.-]*|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*)", re.ASCII)
# Other launchers take "a:0,1,4-7@b:2" as GPUs. ssh would take "1" as the address 0.0.0.1.
_NUMBER = re.compile(r"\d\d?@.*|(.*@)?\d{1,9}(-\d+|(\.\d*)*)")
_ABOUT_GPUS = "A colon gives the number of ranks; choose GPUs with CUDA_VISIBLE_DEVICES"
_SLOTS, _MAX_SLOTS = ("slots", "cpu", "count"), ("max_slots", "max-slots")
_MOST_HOSTS = 10_000
_MOST_SLOTS_AFTER_COLON, _SSH_PORT = 256, 22  # Anything else there is meant as a port.


class Host(NamedTuple):
    name: str  # As ssh takes it.
    slots: int | None = None  # The most ranks that it takes. By default, one for each GPU.

    @property
    def is_local(self) -> bool:
        own = ("localhost", "127.0.0.1", "::1", _identity(socket.gethostname()))
        return _identity(self.name) in own


def parse_hosts(text: str) -> list[Host]:
    """From "a,b:4,node[01-04]"."""
    try:
        return _merge(host for entry in hostlist.split(text) for host in _hosts(entry))
    except ValueError as error:
        raise ValueError(
            f"--hosts {text!r}: {error}. Write it as a,b or a:8,b:8 or node[01-04]."
        ) from None


def read_hostfile(path: Path) -> list[Host]:
    """From a file in Open MPI's form."""
    try:
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"The host file {path} cannot be read: {error.strerror}.") from None
    if "\0" in text:
        raise ValueError(f"{path}, line 1: this is UTF-16, or not text. Save it as UTF-8.")
    hosts: list[Host] = []
    where = ""
    try:
        for number, line in enumerate(text.split("\n"), 1):
            where = f", line {number} ({line.strip()!r})"
            if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
                hosts += _limited(_hosts(*words), len(hosts))
        where = ""
        return _merge(hosts)
    except ValueError as error:
        raise ValueError(
            f"{path}{where}: {error}. Write one host on each line, as `node1` or `node1 slots=8`."
        ) from None


def _hosts(entry: str, *options: str) -> Iterator[Host]:
    if bracketed := re.fullmatch(r"([^@]*@)?\[(.*:.*)\](:.*)?", entry):  # IPv6, as in a URL.
        pattern, count = (bracketed[1] or "") + bracketed[2], bracketed[3]
    elif entry.count(":") == 1:
        pattern, count = entry[: entry.index(":")], entry[entry.index(":") :]
    else:
        pattern, count = entry, None
    if count:
        _check_count(entry, count[1:])
        options = (f"slots={count[1:]}", *options)
    slots = _slots(options)
    for name in hostlist.expand(pattern):
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a host's name")
        if _NUMBER.fullmatch(name) and not addresses.is_numeric(name.rpartition("@")[2]):
            raise ValueError(f"{name!r} is a number, not a host. {_ABOUT_GPUS}")
        yield Host(name, slots)


def _check_count(entry: str, number: str) -> None:
    if number.isdecimal() and int(number) == 0:
        raise ValueError(f"{entry!r} has no slots. {_ABOUT_GPUS}")
    if number.isdecimal() and (int(number) == _SSH_PORT or int(number) > _MOST_SLOTS_AFTER_COLON):
        raise ValueError(
            f"{number} in {entry!r} looks like a port, but a colon gives the host's slots, up to "
            f'{_MOST_SLOTS_AFTER_COLON}. Give a port with --ssh "ssh -p {number}" or in '
            f"~/.ssh/config, or so many slots with `slots={number}` in a host file"
        )


def _slots(options: Iterable[str]) -> int | None:
    counts: dict[str, int] = {}
    for option in options:
        key, _, value = option.lower().partition("=")
        if key not in (*_SLOTS, *_MAX_SLOTS):
            raise ValueError(f"{option!r} is neither `slots=` nor `max_slots=`")
        key = "slots" if key in _SLOTS else "max_slots"
        if not value.isdecimal():
            raise ValueError(f"`{key}` is {value!r}, but must be a whole number")
        if key in counts:
            raise ValueError(f"`{key}` is given twice")
        counts[key] = int(value)
    slots = counts.get("slots", counts.get("max_slots"))
    if slots and slots > counts.get("max_slots", slots):
        raise ValueError(f"`slots` is {slots}, but `max_slots` is {counts['max_slots']}")
    return slots


def _limited(hosts: Iterable[Host], earlier: int = 0) -> list[Host]:
    taken = list(itertools.islice(hosts, _MOST_HOSTS - earlier + 1))
    if earlier + len(taken) > _MOST_HOSTS:
        raise ValueError(f"more than {_MOST_HOSTS} hosts are named, which is the limit")
    return taken


def _identity(name: str) -> str:
    """Case matters in a user's name, but not in a host's."""
    user, at, host = name.rpartition("@")
    return user + at + host.lower().removesuffix(".")


def _merge(hosts: Iterable[Host]) -> list[Host]:
    """As in Open MPI, a host that is named several times has a slot for each."""
    named: dict[str, tuple[str, list[int | None]]] = {}
    for host in _limited(hosts):
        named.setdefault(_identity(host.name), (host.name, []))[1].append(host.slots)
    merged = [
        Host(name, None if counts == [None] else sum(1 if n is None else n for n in counts))
        for name, counts in named.values()
    ]
    if usable := [host for host in merged if host.slots != 0]:
        return usable
    raise ValueError("no host has a slot" if merged else "no host is named")
