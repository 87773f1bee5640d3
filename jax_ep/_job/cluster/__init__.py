"""Finds a process's rank in a job that Slurm, MPI or Kubernetes started."""

from jax_ep._job.cluster import kubernetes, mpi, slurm
from jax_ep._job.cluster.membership import Membership

__all__ = ["IDENTITY", "Membership", "find_membership"]

# Between them, these tell one rank of one job from every other.
IDENTITY = (*mpi.IDENTITY, *slurm.IDENTITY, *kubernetes.IDENTITY)


def find_membership() -> Membership | None:
    """None in a lone process. JAX's own search would ask cloud servers, and misses several cases.

    The innermost starter decides: mpirun may run under srun, and either in a pod. But srun also
    sets the variables of PMI, so only those that name another starter count before its own.
    """
    if mpi.is_mpirun():
        return mpi.membership()
    if slurm.is_step():
        return slurm.membership()
    if mpi.is_pmi():
        return mpi.membership()
    return kubernetes.membership() if kubernetes.is_indexed_job() else None
