"""A pod of an indexed Job."""

import importlib.util
import os

from jax_ep._core.jax_compat import cluster_detector
from jax_ep._job.cluster.membership import Membership, coordinator

IDENTITY = ("JOB_COMPLETION_INDEX",)


def is_indexed_job() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and "JOB_COMPLETION_INDEX" in os.environ


def membership() -> Membership | None:
    detector = cluster_detector("K8sCluster")  # It has no name that JAX's public call would take.
    if not (importlib.util.find_spec("kubernetes") and detector.is_env_present()):
        raise RuntimeError(
            f"This is pod {os.environ['JOB_COMPLETION_INDEX']} of an indexed Kubernetes job, but "
            "the package `kubernetes`, which finds the other pods, is missing. Install `jax[k8s]`."
        )
    rank, size = detector.get_process_id(), detector.get_process_count()
    if size == 1:
        return None
    if rank >= size:
        raise ValueError(
            f"This is pod {rank} of a Kubernetes job whose `parallelism` is {size}. All pods must "
            "run at once, so make `parallelism` and `completions` equal."
        )
    return Membership(rank, size, None, coordinator(detector.get_coordinator_address))
