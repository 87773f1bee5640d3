"""Nodes, NVSHMEM's settings and the size of buffers, for clusters that are not at hand."""

import pytest

from jax_ep._runtime import extension
from jax_ep._runtime.topology import node_sizes
from jax_ep._runtime.windows.nvshmem import loaded_transport, set_defaults, what_is_missing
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


def test_the_users_nvshmem_settings_stand():
    one_host, several = {}, {"NVSHMEM_IB_ENABLE_IBGDA": "0"}
    set_defaults(one_host, 1, needs_nic=False)
    set_defaults(several, 4, needs_nic=True)
    assert one_host["NVSHMEM_REMOTE_TRANSPORT"] == "none"
    assert several["NVSHMEM_IB_ENABLE_IBGDA"] == "0"
    assert "NVSHMEM_REMOTE_TRANSPORT" not in several


@pytest.mark.parametrize(("hosts", "needs_nic"), [(1, False), (1, True), (4, True)])
def test_nvshmem_starts_only_what_is_used(hosts, needs_nic):
    set_defaults(env := {}, hosts, needs_nic=needs_nic)
    assert env["NVSHMEM_DISABLE_NVLS"] == env["NVSHMEM_DISABLE_LOCAL_ONLY_PROXY"] == "1"
    assert ("NVSHMEM_REMOTE_TRANSPORT" in env) != needs_nic
    assert (env.get("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME") == "lo") == (hosts == 1)


@pytest.mark.parametrize(
    ("plugins", "name"),
    [(["ibrc", "ibgda"], "IBGDA"), (["ibrc"], "IBRC through the CPU proxy"), ([], "no NIC")],
)
def test_the_transport_is_named_after_the_plugins_that_stayed(plugins, name):
    lines = [f"7f00-7f10 r-xp 0 00:00 1 /lib/nvshmem_transport_{each}.so.3" for each in plugins]
    assert loaded_transport("\n".join(lines)).startswith(name)


def test_a_missing_nic_is_named(tmp_path):
    assert "spans 2 hosts, but this one has no RDMA NIC" in what_is_missing(2, tmp_path)
    assert what_is_missing(1, tmp_path) == ""
    (tmp_path / "mlx5_0").touch()
    assert what_is_missing(2, tmp_path) == ""
