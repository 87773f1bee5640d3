"""The rules for starting NVSHMEM, with stand-ins for the library and for hosts not at hand."""

import os
from types import SimpleNamespace

import pytest

from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import extension
from jax_ep._runtime.process import THIS_PROCESS, Hosts
from jax_ep._runtime.tuning import Tuning
from jax_ep._runtime.windows import hardware, nvshmem
from jax_ep._runtime.windows.nvshmem_settings import Cluster, defaults

QUEUES = "NVSHMEM_IBGDA_NUM_RC_PER_PE"


class Library:
    """NVSHMEM on one GPU. As the real one does, it crashes if it allocates with no heap."""

    def __init__(self):
        self.gpu = SimpleNamespace(free_bytes=2**33, rdma_write_ordering=0)
        self.state = SimpleNamespace(has_heap=True, uses_ibgda=True)
        self.flushes = []  # Of each start.
        self.heap_built_version = self.heap_loaded_version = lambda: [3, 6, 5]
        self.heap_unique_id = lambda: b"id"
        self.heap_peer_window = self.heap_release = lambda *_: 0
        self.describe_device = lambda _: self.gpu

    def heap_join(self, device, unique_id, pe, num_pes, needs_flush):
        self.flushes.append(needs_flush)
        return self.state

    def heap_allocate(self, device, size):
        assert self.state.has_heap
        return 1


@pytest.fixture
def library(monkeypatch):
    library = Library()
    monkeypatch.setattr(extension, "load", lambda: library)
    monkeypatch.setattr(nvshmem, "cuda_ordinal", lambda _: 0)
    monkeypatch.setattr(THIS_PROCESS, "nvshmem", None)
    monkeypatch.setattr(os, "environ", {})
    return library


def join():
    return nvshmem.join(Rendezvous(60), Hosts({0: "alpha"}, {0: [0]}, count=1), 60)


def test_a_start_with_no_heap_is_an_error_and_is_not_repeated(library):
    library.state.has_heap = False
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"could not allocate .* 8192 MiB free.*doctor"):
            join()
    assert len(library.flushes) == 1


def test_a_full_gpu_never_starts_and_may_try_again(library):
    library.gpu.free_bytes = 511 * 2**20
    with pytest.raises(RuntimeError, match=r"needs 512 MiB .* has 511 MiB free.*MEM_FRACTION"):
        join()
    assert not library.flushes
    library.gpu.free_bytes = 2**30
    assert join().transport == "IBGDA"


@pytest.mark.parametrize(("ordering", "flushes"), [(0, True), (100, False), (200, False)])
def test_only_a_gpu_that_does_not_order_a_nic_s_writes_flushes(library, ordering, flushes):
    library.gpu.rdma_write_ordering = ordering
    join()
    assert library.flushes == [flushes]


def test_the_users_settings_stand(library):
    os.environ["NVSHMEM_REMOTE_TRANSPORT"] = "ucx"
    join()
    assert os.environ["NVSHMEM_REMOTE_TRANSPORT"] == "ucx"
    assert os.environ["NVSHMEM_DISABLE_NVLS"] == "1"


@pytest.mark.parametrize(
    ("uses_ibgda", "plugins", "name"),
    [
        (True, ["ibrc", "ibgda"], "IBGDA"),
        (False, ["ibrc", "ibgda"], "IBRC through the CPU proxy"),
        (False, ["libfabric"], "LIBFABRIC through the CPU proxy"),
        (False, [], "no NIC: through peer memory"),
    ],
)
def test_the_transport_is_ibgda_only_if_the_device_state_says_so(uses_ibgda, plugins, name):
    lines = [f"7f00-7f10 r-xp 0 00:00 1 /lib/nvshmem_transport_{each}.so.3" for each in plugins]
    assert nvshmem.name_transport(uses_ibgda, "\n".join(lines)) == name


@pytest.mark.parametrize(("hosts", "needs_nic"), [(1, False), (1, True), (4, True)])
def test_nvshmem_starts_only_what_is_used(hosts, needs_nic):
    env = defaults(Cluster(8, hosts, needs_nic))
    assert env["NVSHMEM_DISABLE_NVLS"] == env["NVSHMEM_DISABLE_LOCAL_ONLY_PROXY"] == "1"
    assert env.get("NVSHMEM_REMOTE_TRANSPORT") == (None if needs_nic else "none")
    assert ("NVSHMEM_IB_ENABLE_IBGDA" in env) == needs_nic
    assert (env.get("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME") == "lo") == (hosts == 1)


@pytest.mark.parametrize("processes", [2, 16, 128, 136, 256])
def test_one_peer_s_queues_fill_a_link_though_each_stalls_for_a_round_trip(processes):
    queues = int(defaults(Cluster(processes, 2, needs_nic=True))[QUEUES])
    sending_us, round_trip_us = Tuning().message_bytes / 50e3, 10
    assert queues * sending_us >= sending_us + round_trip_us
    assert queues >= 8  # What NVSHMEM takes on ConnectX-8.
    assert queues * processes <= 2048


def test_a_large_job_leaves_the_queues_to_nvshmem():
    assert QUEUES not in defaults(Cluster(264, 33, needs_nic=True))


def test_efa_takes_libfabric():
    env = defaults(Cluster(16, 2, needs_nic=True, has_only_efa=True))
    assert env["NVSHMEM_REMOTE_TRANSPORT"] == "libfabric"
    assert env["NVSHMEM_LIBFABRIC_PROVIDER"] == "efa"
    assert "NVSHMEM_IB_ENABLE_IBGDA" not in env


@pytest.mark.parametrize("channels", [False, True])
def test_nvlink_between_hosts_is_used_only_with_imex_channels(channels):
    env = defaults(Cluster(8, 2, needs_nic=True, has_imex_channels=channels))
    assert ("NVSHMEM_DISABLE_MNNVL" in env) != channels


def test_what_a_host_lacks_is_named(tmp_path, monkeypatch):
    def add_nic(name, driver):
        (device := tmp_path / "sys/class/infiniband" / name / "device").mkdir(parents=True)
        (device / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")

    monkeypatch.setattr(hardware, "has_library", lambda _: True)
    assert "spans 2 hosts, but this one has no RDMA NIC" in nvshmem.what_is_missing(2, tmp_path)
    assert nvshmem.what_is_missing(1, tmp_path) == ""
    add_nic("rdmap79s0", "efa")
    assert "EFA needs GDRCopy" in nvshmem.what_is_missing(2, tmp_path)
    add_nic("mlx5_0", "mlx5_core")
    assert nvshmem.what_is_missing(2, tmp_path) == ""
