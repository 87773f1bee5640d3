"""Nodes and the size of buffers, for clusters that are not at hand."""

import pytest

from jax_ep._runtime import extension
from jax_ep._runtime.topology import node_sizes
from jax_ep._tools.traffic.case import Case

needs_module = pytest.mark.skipif(not extension.is_built(), reason="built without CUDA")


def window_bytes(ranks, per_node, mode, tokens, experts=256, hidden=7168):
    return Case(ranks, per_node, tokens, hidden, experts, top_k=8).buffer_bytes(mode)


@needs_module
@pytest.mark.parametrize(
    ("case", "limit"),
    [
        ((8, 8, "auto", 4096), 2**26),
        ((256, 8, "latency", 128), 1.6e9),
        ((64, 8, "throughput", 4096), 327.4e6),
        ((256, 8, "throughput", 4096), 512e6),
        ((64, 1, "throughput", 4096), 512e6),
        ((16, 8, "auto", 2048, 448, 5120), 200e6),
    ],
)
def test_buffers_are_bounded(case, limit):
    assert window_bytes(*case) < limit


@needs_module
def test_buffers_hardly_grow_with_experts_or_a_throughput_batch():
    few, many = (window_bytes(64, 8, "latency", 128, experts) for experts in (64, 4096))
    assert many - few <= 8 * 4096 // 64  # The counter of each local expert's load.
    small = window_bytes(16, 8, "throughput", 4096)
    assert window_bytes(16, 8, "throughput", 4096, experts=4096) < small + 3e6
    assert window_bytes(16, 8, "throughput", 40960) < small + 40960 * 1000


@pytest.mark.parametrize(
    ("hosts", "sizes"),
    [
        ("aaaabbbb", [1, 2, 4]),
        ("aaabbb", [1, 3]),
        ("abab", [1]),
        ("aaaabb", [1, 2]),
        ("a" * 74, [1, 2, 37]),
    ],
    ids=lambda value: value[:8] if isinstance(value, str) else "",
)
def test_nodes_are_runs_of_ranks_that_map_each_other(hosts, sizes):
    mapped = [(rank, [other == own for other in hosts]) for rank, own in enumerate(hosts)]
    assert node_sizes(len(hosts), mapped) == sizes
