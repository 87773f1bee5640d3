"""Experts travel between any pairs of ranks, and are added in a fixed order."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from harness import Setup, on_gpu

from jax_ep._core.jax_compat import stage_axes
from jax_ep._lending.copies import Carrier, Steps, direct_reach, run_steps

STEPS, SOURCES, TARGETS = 7, 3, 2
# By the kernel, by the kernel and by dispatches across nodes, and by dispatches alone.
ON_GPUS = [Setup("throughput"), Setup("throughput", 4), Setup("latency")]
ON_CPUS = [Setup(ranks_per_node=4)]
# On a GPU, the first goes several times round the rings and ends within a chunk.
SHAPES = [
    ((1301, 1616) if on_gpu() else (9, 16), jnp.bfloat16),
    ((5,), np.float32),
    ((3, 7), np.float16),
]


def draw_steps(ranks):
    direction, peer, expert = np.zeros((3, ranks.size, STEPS), np.int32)
    for step in range(STEPS):
        pairs = ranks.random.permutation(ranks.size).reshape(-1, 2)
        for sender, receiver in pairs[: ranks.random.integers(len(pairs) + 1)]:
            both = [sender, receiver], step
            direction[both], peer[both] = (1, -1), (receiver, sender)
            expert[both] = ranks.random.integers((SOURCES, TARGETS))
    return Steps(direction, peer, expert, np.full(ranks.size, STEPS, np.int32))


def expected(steps, reach, adds, source, target):
    target, is_far = target.copy(), steps.peer // reach != np.arange(len(target))[:, None] // reach
    receipts = np.argwhere(steps.direction < 0).tolist()
    for rank, step in sorted(receipts, key=lambda each: is_far[*each]):
        sender, into = steps.peer[rank, step], (rank, steps.expert[rank, step])
        arrived = source[sender, steps.expert[sender, step]]
        target[into] = target[into] + arrived if adds else arrived
    return target


@pytest.mark.ranks(8, setups=ON_GPUS if on_gpu() else ON_CPUS)
def test_experts_are_copied_and_added_in_place(ranks):
    group = ranks.group(num_experts=8, top_k=2, hidden=8192, max_tokens=64)

    reach = direct_reach(group) if on_gpu() else ranks.setup.ranks_per_node

    def run(adds, steps, sources, targets):
        carrier = Carrier(group, TARGETS, reach, 64, False, stage_axes())
        return run_steps(carrier, steps, sources, targets, adds=adds)

    def draw(count):  # Their sums are rounded, so the order shows.
        return [
            (ranks.small_integers(count, *s, dtype=t, limit=100) / 7).astype(t) for s, t in SHAPES
        ]

    arrays = draw(SOURCES), draw(TARGETS)
    placed = ranks.put(arrays)
    for adds in (False, True):
        program = ranks.compile(functools.partial(run, adds))
        for _ in range(3):
            steps = draw_steps(ranks)
            wanted = [expected(steps, reach, adds, *pair) for pair in zip(*arrays, strict=True)]
            ranks.assert_equal(program(steps, *placed), wanted)
