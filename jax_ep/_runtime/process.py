"""The state that all groups of this process share."""

import dataclasses
from collections.abc import Iterable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Hosts:
    """For each process of the job, its host's name and the processes whose memory it maps."""

    names: dict[int, str]
    mapped: dict[int, list[int]]
    count: int  # Containers on different machines may have one name.

    def map_each_other(self, processes: Iterable[int]) -> bool:
        wanted = set(processes)
        return all(wanted.issubset(self.mapped[process]) for process in wanted)


@dataclasses.dataclass
class World:
    """NVSHMEM, once it has started."""

    device: int
    hosts: dict[int, str]
    mapped: list[bool]  # Whether this process's GPU can address each PE.
    transport: str  # What reaches the others, in words.
    spare_bytes: int = 2**26  # The largest window that may fit in the heap as it is.


@dataclasses.dataclass
class Process:
    # Ids depend only on the order in which groups are made, so compiled programs can be cached.
    last_group_id: int = 0
    # Of `get_group`: its arguments, and the group. The oldest first.
    cached_groups: list[tuple[dict[str, Any], Any]] = dataclasses.field(default_factory=list)
    hosts: Hosts | None = None
    nvshmem: World | str | None = None  # Or why it did not start.
    sm_partition: Any = None  # Set by the benchmark, where ranks share a GPU.


THIS_PROCESS = Process()
