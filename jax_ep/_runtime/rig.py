"""What tests and benchmarks change about a group's native side. See csrc/runtime/rig.h."""

from typing import Any

from jax_ep._core.jax_compat import cuda_ordinal
from jax_ep._runtime import extension
from jax_ep._runtime.process import THIS_PROCESS
from jax_ep._runtime.topology import Member
from jax_ep._runtime.tuning import Tuning


def make_rig(settings: Tuning, member: Member) -> Any:
    """None in ordinary use."""
    wanted, partition = settings.simulation, THIS_PROCESS.sm_partition
    if not (wanted or partition or settings.calls_made or settings.counts_launches):
        return None
    testing, simulation = extension.load().testing, None
    if wanted:
        slow_from, slow_to = wanted.slow_link or (-1, -1)
        simulation = testing.Simulation(
            hostile=wanted.hostile,
            latency_ns=round(wanted.latency_us * 1000),
            ns_per_byte=1 / wanted.gb_per_s,
            slow_peer=slow_to if member.rank == slow_from else -1,
            queues=wanted.queues,
        )
    device, num_ranks = cuda_ordinal(member.device), len(member.peers)
    return testing.TestRig(device, num_ranks, simulation, partition, settings.calls_made)
