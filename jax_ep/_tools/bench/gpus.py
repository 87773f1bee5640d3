"""Which ranks share a GPU. Every process calls these functions."""

import os

import jax

from jax_ep._core.jax_compat import cuda_ordinal
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension
from jax_ep._runtime.process import THIS_PROCESS

MPS_SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"


def look(rendezvous: Rendezvous) -> tuple[str | None, int]:
    """The first local GPU's name and free memory, while no process is allocating."""
    ordinal, info = cuda_ordinal(jax.local_devices()[0]), None
    rendezvous.gather("look at memory")
    if ordinal is not None and extension.is_built():
        info = extension.load().describe_device(ordinal)
    rendezvous.gather("look at memory")
    return (info.uuid, info.free_bytes) if info else (None, 0)


def share(rendezvous: Rendezvous) -> tuple[int, int | None]:
    """The ranks on this GPU, and the SMs that each now has to itself, if MPS lets it see them all.

    csrc/testing/sm_partition.h says why. It holds for the groups that are made later.
    """
    gpu, _ = look(rendezvous)
    gpus = rendezvous.gather("name their GPUs", gpu)
    sharers = [process for process, theirs in gpus.items() if gpu and theirs == gpu]
    if len(sharers) < 2 or os.environ.get(MPS_SHARE) != "100":
        return max(len(sharers), 1), None
    ordinal, index = cuda_ordinal(jax.local_devices()[0]), sharers.index(jax.process_index())
    if THIS_PROCESS.sm_partition is None:
        partition = extension.load().testing.SmPartition(ordinal, index, len(sharers))
        THIS_PROCESS.sm_partition = partition
    return len(sharers), THIS_PROCESS.sm_partition.num_sms
