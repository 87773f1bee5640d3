"""Checks where a job's ranks lie, and what turned out to connect them."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator

from jax_ep._tools.doctor.findings import Finding, Level, some


def check_hosts(hosts: list[str]) -> Iterator[Finding]:
    """`hosts` has each process's."""
    by_count = defaultdict(list)
    for host, count in Counter(hosts).items():
        by_count[count].append(host)
    if len(by_count) > 1:
        counts = "; ".join(f"{count} on {some(names)}" for count, names in by_count.items())
        yield Finding(
            Level.ERROR,
            "job",
            f"NVSHMEM needs as many processes on each host, but there are {counts}.",
            "Give every host the same number, as `srun --ntasks-per-node` does.",
        )


def check_peer_access(hosts: list[str], ranks_per_node: int) -> Finding:
    """`hosts` has each rank's."""
    if ranks_per_node >= (most := max(Counter(hosts).values())):
        return Finding(Level.OK, "peer access", f"Within nodes of {ranks_per_node} rank(s)")
    return Finding(
        Level.WARNING,
        "peer access",
        f"A host has {most} ranks, but only runs of {ranks_per_node} map each other's memory. "
        "Rows for the others take the network.",
        "Number the ranks host by host, and let every process see all its host's GPUs: no "
        "--gpus-per-task or --gpu-bind. `nvidia-smi topo -p2p r` shows what the hardware allows.",
    )


def check_ibgda(networks: dict[int, str]) -> Finding:
    """`networks` has what each process uses between nodes."""
    if all("LIBFABRIC" in name for name in networks.values()):
        return Finding(Level.NOTE, "IBGDA", "Not in use: EFA and Slingshot take the CPU proxy.")
    others = {process: name for process, name in networks.items() if "IBGDA" not in name}
    if not others:
        return Finding(Level.OK, "IBGDA", "Started in every process")
    setting = os.environ.get("NVSHMEM_IB_ENABLE_IBGDA", "")
    if setting.lower().startswith(("0", "n", "f")):
        remedy = f"Unset NVSHMEM_IB_ENABLE_IBGDA, which is {setting}."
    else:
        remedy = (
            "It needs an mlx5 NIC, libmlx5 and GPUDirect: see the lines above. "
            "With NVSHMEM_DEBUG=INFO, the reason precedes `init failed for transport: IBGDA`."
        )
    return Finding(
        Level.WARNING,
        "IBGDA",
        f"It did not start in processes {some(others)}, which use "
        f"{some(sorted(set(others.values())))}. Small messages will be slower.",
        remedy,
    )
