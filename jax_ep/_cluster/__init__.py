"""Finds a process's place in a job that Slurm, MPI or Kubernetes started."""

from jax_ep._cluster import kubernetes, mpi, slurm
from jax_ep._cluster.place import Place

__all__ = ["IDENTITY", "Place", "find_place"]

# Between them, these tell one rank of one job from every other.
IDENTITY = (*mpi.IDENTITY, *slurm.IDENTITY, *kubernetes.IDENTITY)


def find_place() -> Place | None:
    """None in a lone process. JAX's own search would ask cloud servers, and misses several cases.

    The innermost starter decides: mpirun may run under srun, and either in a pod. But srun also
    sets the variables of PMI, so only those that name another starter count before its own.
    """
    if mpi.is_mpirun():
        return mpi.place()
    if slurm.is_step():
        return slurm.place()
    if mpi.is_pmi():
        return mpi.place()
    return kubernetes.place() if kubernetes.is_indexed_job() else None
