"""Chooses NVSHMEM's environment variables for a job."""

from typing import NamedTuple

# Under adaptive routing, a signal waits one round trip for the earlier writes of its queue pair,
# and holds up what follows. A message of 112 KiB takes 2.3 us at 50 GB/s, so a round trip of 10 us
# needs six queues to a peer. Credits take turns in the same queues, and messages may be smaller.
_WANTED_QUEUES = 16
# NVSHMEM connects to every process of the job, and a queue pair takes about 0.6 MiB of the GPU.
_MOST_QUEUES_IN_ALL = 2048
_NVSHMEM_MOST_QUEUES = 8  # Its own choice on ConnectX-8. On other NICs it takes 2.


class Cluster(NamedTuple):
    """What decides the settings. It is the same in every process."""

    num_processes: int
    num_hosts: int
    needs_nic: bool  # Whether some GPUs cannot map each other with CUDA IPC.
    has_only_efa: bool = False
    has_imex_channels: bool = False


def queues_per_peer(num_processes: int) -> int | None:
    """None leaves the choice to NVSHMEM, so that we never set fewer than it would."""
    queues = min(_WANTED_QUEUES, _MOST_QUEUES_IN_ALL // num_processes)
    return queues if queues >= _NVSHMEM_MOST_QUEUES else None


def defaults(cluster: Cluster) -> dict[str, str]:
    """The values of the variables that the user has not set."""
    settings = {
        # No collective of NVSHMEM's carries data, and a failure to set up multicast is fatal.
        "NVSHMEM_DISABLE_NCCL": "1",
        "NVSHMEM_DISABLE_NVLS": "1",
        # With no NIC to drive, the proxy would spin on a core only to serve timeouts.
        "NVSHMEM_DISABLE_LOCAL_ONLY_PROXY": "1",
    }
    if cluster.num_hosts == 1:
        settings["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"
    if not cluster.has_imex_channels:  # Otherwise, NVSHMEM could allocate no heap on a GB200.
        settings["NVSHMEM_DISABLE_MNNVL"] = "1"
    if not cluster.needs_nic:
        settings["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    elif cluster.has_only_efa:
        settings |= {"NVSHMEM_REMOTE_TRANSPORT": "libfabric", "NVSHMEM_LIBFABRIC_PROVIDER": "efa"}
    else:
        settings["NVSHMEM_IB_ENABLE_IBGDA"] = "1"
        if queues := queues_per_peer(cluster.num_processes):
            settings["NVSHMEM_IBGDA_NUM_RC_PER_PE"] = str(queues)
    return settings
