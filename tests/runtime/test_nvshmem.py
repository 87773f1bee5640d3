"""Starting NVSHMEM, and doing without it."""

from pathlib import Path

import pytest
from commands import TESTS, launch, run

SCRIPTS = TESTS / "runtime/nvshmem_scripts.py"
NO_NIC = {"NVSHMEM_REMOTE_TRANSPORT": "none", "NVSHMEM_IB_ENABLE_IBGDA": "0"}
NO_NIC["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"


def test_a_collective_call_that_fails_or_hangs_names_the_hosts_in_every_process():
    output = launch("cpu", 2, SCRIPTS, "calls_with_deadlines")
    assert "[0] returned: []" in output
    assert "[1] returned: {}" in output
    for error in (
        "RuntimeError: On alpha (processes [0]), beta (processes [1]): no transport",
        "TimeoutError: beta (processes [1]) did not start. It had 0.5 s.",
        "TimeoutError: alpha (processes [0]) did not start. On beta (processes [1]): no transport",
    ):
        assert output.count(error) == 2


@pytest.mark.gpu
def test_another_version_is_never_started_and_groups_within_a_host_do_without_it(tmp_path):
    # A stand-in that claims a later version. test_nvshmem_wheels.py has real ones, but no GPU.
    function = "void nvshmemx_vendor_get_version_info(int* a, int* b, int* c)"
    (tmp_path / "new.c").write_text(function + "{ *a = 3; *b = 99; *c = 1; }")
    run(["cc", "-shared", "-fPIC", tmp_path / "new.c", "-o", tmp_path / "new.so"])
    preload = "-x", f"LD_PRELOAD={tmp_path}/new.so"
    output = launch("gpu", 2, *preload, SCRIPTS, "use_another_version")
    assert output.count("RuntimeError: NVSHMEM 3.99.1 is loaded, but jax_ep was built on 3.") == 2
    assert output.count("slower xla back end on GPUs. NVSHMEM 3.99.1 is loaded") == 2
    assert output.count("] exact") == 4


@pytest.mark.gpu
def test_with_no_path_between_hosts_groups_within_them_get_the_kernels():
    no_path = NO_NIC | {"NVSHMEM_DISABLE_P2P": "1"}
    output = launch("gpu", 4, SCRIPTS, "have_no_path_between_hosts", timeout=90, **no_path)
    assert output.count("] exact") == output.count("cuda by peer memory") == 8
    assert output.count("host1 (processes [2, 3]): NVSHMEM could not start") == 8
    # Nothing tried it twice. These are NVSHMEM's words, which vary with its version.
    assert max(map(output.count, ("detect topo failed", "common init failed"))) == 4
    has_nic = any(Path("/sys/class/infiniband").glob("*"))
    assert ("The job spans 2 hosts, but this one has no RDMA NIC" in output) != has_nic


@pytest.mark.gpu
def test_a_join_that_hangs_names_the_hosts():
    output = launch("gpu", 2, SCRIPTS, "never_join", timeout=60, **NO_NIC)
    hosts = "host0 (processes [0]), host1 (processes [1])"
    assert output.count(f"TimeoutError: {hosts} did not start NVSHMEM. It had 3 s.") == 2


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    ("free_mib", "cause"),
    [(384, "NVSHMEM needs 512 MiB to start"), (1536, "NVSHMEM could not allocate and register")],
)
def test_too_little_memory_is_an_error_in_every_process_or_the_fallback(free_mib, cause):
    # With steps of 2 GiB, the second case passes our check and fails inside NVSHMEM's start.
    step = {"NVSHMEM_CUMEM_GRANULARITY": str(2**31)}
    output = launch("gpu", 2, SCRIPTS, "start_on_a_full_gpu", free_mib, timeout=90, **step)
    for start in ("] RuntimeError: ", "slower xla back end on GPUs. "):
        lines = [line for line in output.splitlines() if start in line]
        assert len(lines) == 2
        assert all(cause in line and "XLA_PYTHON_CLIENT_MEM_FRACTION" in line for line in lines)
    assert output.count("] exact") == 4


@pytest.mark.gpu
def test_no_proxy_spins_without_a_nic():
    assert launch("gpu", 2, SCRIPTS, "rest").count("busy cores: 0") == 2
