"""A rank of mpirun or mpiexec."""

import importlib.util
import os
import re
import socket

from jax_ep._core.jax_compat import cluster_detector
from jax_ep._job import addresses
from jax_ep._job.cluster import pmi
from jax_ep._job.cluster.membership import Membership, coordinator

# The variables for the job's size, the rank, the rank on its host and the ranks on its host.
_NAMES = (
    tuple(f"OMPI_COMM_WORLD_{each}" for each in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE")),
    tuple(f"MV2_COMM_WORLD_{each}" for each in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI.
    ("PMI_SIZE", "PMI_RANK", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),  # Cray's.
)
IDENTITY = (*(name for names in _NAMES for name in names[:2]), "PMI_ID", "PMIX_NAMESPACE")


def is_mpirun() -> bool:
    """Whether the launcher is certainly not srun."""
    signs = "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "MPI_LOCALRANKID"
    return any(name in os.environ for name in signs)


def is_pmi() -> bool:
    return "PMI_SIZE" in os.environ


def membership() -> Membership | None:
    env = os.environ
    names = max(_NAMES, key=lambda names: (names[0] in env, names[2] in env))  # The best match.
    size, rank, local_rank, local_size = (int(env[each]) if each in env else None for each in names)
    if size == 1:
        return None
    one_host = size is not None and local_size == size
    chosen = env.get("JAX_COORDINATOR_ADDRESS") and None not in (size, local_rank)
    if names is not _NAMES[0] and pmi.is_offered() and not chosen:
        return _ask_launcher()
    if size is None or rank is None or local_rank is None:
        missing = ", ".join(name for name in names[:3] if name not in env)
        raise RuntimeError(
            f"An MPI launcher started this process, but did not set {missing}. Start the job with "
            "`jax-ep launch`, or call `jax.distributed.initialize` with each process's rank."
        )

    def find(seconds: int, port: str | None) -> str:
        if "OMPI_MCA_orte_hnp_uri" in env:  # Open MPI 4.
            return cluster_detector("OmpiCluster").get_coordinator_address(seconds, port)
        if importlib.util.find_spec("mpi4py"):
            return _ask_mpi4py(size, seconds, port)
        return _guess_from_open_mpi_5(rank, size, port)

    return Membership(rank, size, local_rank, coordinator(find), one_host)


def _ask_launcher() -> Membership | None:
    try:
        client = pmi.Client()
        if client.size == 1:
            return None
        here = socket.gethostname()
        client.put(f"host-{client.rank}", here)
        if client.rank == 0:
            client.put("port", str(addresses.free_port()))
        client.barrier()
        hosts = [client.get(f"host-{rank}") for rank in range(client.size)]
        free = client.get("port")
    except OSError as error:
        raise RuntimeError(
            f"The MPI launcher did not say where rank 0 runs: {error}. Every rank must call "
            "`jax_ep.initialize()`, and a wrapper must leave the descriptor PMI_FD open. Or set "
            "JAX_COORDINATOR_ADDRESS=HOST:PORT, with rank 0's host."
        ) from None
    other = next((host for host in hosts if host != hosts[0]), None)
    return Membership(
        rank=client.rank,
        size=client.size,
        local_rank=hosts[: client.rank].count(here),
        coordinator=coordinator(lambda _, port: f"{hosts[0]}:{port or free}"),
        one_host=other is None,
        other_host=other,
    )


def _ask_mpi4py(size: int, seconds: int, port: str | None) -> str:
    detector = cluster_detector("Mpi4pyCluster")
    if (seen := detector.get_process_count()) != size:
        raise RuntimeError(
            f"The launcher started {size} ranks, but mpi4py sees {seen}, so it was built for "
            "another MPI. Rebuild it, or set JAX_COORDINATOR_ADDRESS=HOST:PORT, with rank 0's host."
        )
    return detector.get_coordinator_address(seconds, port)


def _guess_from_open_mpi_5(rank: int, size: int, port: str | None) -> str:
    """As JAX does under Open MPI 4, this takes rank 0 to be on mpirun's host."""
    mpirun = re.fullmatch(r"[^-]+-(.+)-(\d+)@\d+", os.environ.get("PMIX_NAMESPACE", ""))
    here = os.environ.get("PMIX_HOSTNAME") or socket.gethostname()
    if not mpirun or (rank == 0 and mpirun[1].split(".")[0] != here.split(".")[0]):
        remedy = "Start mpirun on rank 0's host, or install" if mpirun else "Install"
        raise RuntimeError(
            f"The MPI launcher does not tell the other ranks where rank 0 runs (this is rank "
            f"{rank} of {size}, on {here}). {remedy} mpi4py, or give every rank "
            "JAX_COORDINATOR_ADDRESS=HOST:PORT with that host."
        )
    return f"{mpirun[1]}:{port or 2**16 - 1 - int(mpirun[2]) % 2**12}"
