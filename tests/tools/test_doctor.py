"""`jax-ep doctor`, on made-up hosts and links."""

import dataclasses
import io
import itertools
import shutil
import tomllib
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from rich.console import Console

from jax_ep._job.rendezvous import Rendezvous
from jax_ep._ops import api
from jax_ep._runtime import extension
from jax_ep._runtime.windows import hardware
from jax_ep._tools import doctor
from jax_ep._tools.doctor import job, report, software
from jax_ep._tools.doctor.findings import Finding, Level
from jax_ep._tools.doctor.machine import Machine
from jax_ep._tools.doctor.probe import Load, Outcome, Probe
from jax_ep._tools.doctor.survey import MOST_BLOCKS, Grid, Surveyor
from jax_ep._tools.launch import Platform

NIC = "sys/class/infiniband/mlx5_{}/ports/1/{}"
WIRING = (
    "\t\x1b[4mGPU0\tGPU1\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n"
    "GPU0\t X \t{0}\tPIX\t0-47\t0\t\tN/A\n"
    "GPU1\t{0}\t X \tSYS\t48-95\t1\t\tN/A\n"
    "NIC0\tPIX\tSYS\t X \t\t\t\t\n\nLegend:\n\n  X    = Self\n"
)
SOUND = {
    "bin/nvidia-smi": '#!/bin/sh\nexec /bin/cat "${0%/*}/${1#--}"\n',  # It shows the files below.
    "bin/query-gpu=name,driver_version": "NVIDIA H200, 580.65.06\n" * 2,
    "bin/topo": WIRING.format("NV18"),
    "sys/bus/pci/devices/0000:18:00.0/vendor": "0x10de\n",
    "sys/bus/pci/devices/0000:18:00.0/class": "0x030200\n",
    **{NIC.format(n, "state"): "4: ACTIVE\n" for n in (0, 1)},
    **{NIC.format(n, "rate"): "400 Gb/sec (4X NDR)\n" for n in (0, 1)},
    **{NIC.format(n, "link_layer"): "InfiniBand\n" for n in (0, 1)},
    "dev/infiniband/uverbs0": "",
    "sys/module/nvidia_peermem/version": "580.65.06\n",
    "proc/driver/nvidia/params": 'RegistryDwords: "PeerMappingOverride=1;"\n',
    "bin/-q": "    CliqueId    : 0\n    ClusterUUID : 00000000-0000-0000-0000-000000000000\n",
}
GB200 = {"bin/-q": "    ClusterUUID : 0abc9829-d4c8-491c-8da5-ad28fb34876b\n"}
NO_DRIVER = "#!/bin/sh\necho 'NVIDIA-SMI has failed: no driver.'\nexit 9\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes a sound host with two GPUs, then applies changes. None removes a path."""
    native = types.SimpleNamespace(cuda_version=(13, 0))
    native.heap_built_version = native.heap_loaded_version = lambda: [3, 5, 21]
    monkeypatch.setattr(extension, "load", lambda: native)
    monkeypatch.setattr(hardware, "has_library", lambda _: True)
    monkeypatch.setattr(Machine, "lockable_bytes", lambda _: None)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("BOOTSTRAP_UID_SOCK_IFNAME", "IB_ENABLE_IBGDA", "REMOTE_TRANSPORT"):
        monkeypatch.delenv(f"NVSHMEM_{name}", raising=False)

    def make(changes=None):
        for name, text in [*SOUND.items(), *(changes or {}).items()]:
            if text is None:
                shutil.rmtree(tmp_path / name)
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)
                (tmp_path / name).chmod(0o755)
        return Machine(tmp_path)

    return make


def problems(machine, platform=None, on_gpu=True, spans_hosts=True):
    findings = doctor.check_host(machine, platform, on_gpu=on_gpu, spans_hosts=spans_hosts)
    return [each for each in findings if each.level > Level.NOTE]


def printed(show):
    console = Console(file=io.StringIO(), width=300, markup=False)
    return show(console), console.file.getvalue()


@pytest.mark.parametrize(
    ("capability", "built", "warns"),
    [("9.0", "portable", True), ("9.0", "hopper", False), ("8.0", "portable", False)],
)
def test_a_build_without_hopper_s_gemm_is_named_on_hopper(capability, built, warns, monkeypatch):
    monkeypatch.setattr(
        extension, "gemm_kernels", lambda: {(80, 90, built, "multiply", "bfloat16")}
    )
    findings = software.check_experts([types.SimpleNamespace(compute_capability=capability)])
    assert [each.level for each in findings] == [Level.WARNING] * warns


def test_a_sound_host_is_described(host):
    findings = doctor.check_host(host(), None, on_gpu=True, spans_hosts=True)
    assert {each.level for each in findings} == {Level.OK}
    assert {
        "580.65.06, with 2 x NVIDIA H200",
        "Joins all 2 GPUs",
        "2 x 400 Gb/sec InfiniBand: mlx5_0:1, mlx5_1:1",
    } <= {each.text for each in findings}


@pytest.mark.parametrize(
    ("changes", "level", "text", "remedy"),
    [
        ({"bin/nvidia-smi": NO_DRIVER}, Level.WARNING, "has failed: no driver.", "dmesg"),
        ({"bin": None}, Level.WARNING, "not on PATH", "--gpus all"),
        (
            {"bin/query-gpu=name,driver_version": "NVIDIA H200, 550.54.15\n"},
            Level.WARNING,
            "CUDA 13 needs driver 580 or later, not 550.54.15",
            "cuda-compat",
        ),
        ({"bin/topo": WIRING.format("SYS")}, Level.WARNING, "PCIe joins GPUs 0-1", "nvlink"),
        (GB200, Level.WARNING, "no IMEX channel", "nvidia-imex"),
        ({"sys/class": None}, Level.ERROR, "no RDMA NIC", 'backend="xla"'),
        ({NIC.format(1, "state"): "1: DOWN"}, Level.WARNING, "Not active: mlx5_1:1.", "ibstat"),
        ({NIC.format(n, "state"): "2: INIT" for n in (0, 1)}, Level.ERROR, "Not active", "subnet"),
        ({"sys/class/infiniband/mlx5_1": None}, Level.WARNING, "2 GPUs share 1", "a NIC"),
        ({"dev": None}, Level.ERROR, "uverbs", "Pass /dev/infiniband"),
        ({"sys/module": None}, Level.WARNING, "DMA-BUF", "modprobe nvidia_peermem"),
        ({"proc/driver/nvidia/params": ""}, Level.WARNING, "needs the CPU", "NVreg_Registry"),
    ],
)
def test_each_fault_of_a_host_has_its_remedy(host, changes, level, text, remedy):
    first, *_ = problems(host(changes))
    assert first.level == level
    assert text in first.text
    assert remedy in first.remedy


def test_the_network_matters_only_across_hosts(host, monkeypatch):
    monkeypatch.setattr(hardware, "has_library", lambda _: False)
    monkeypatch.setattr(Machine, "lockable_bytes", lambda _: 65536)
    monkeypatch.setenv("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "lo")
    library, locked, interface = problems(host())
    assert "rdma-core" in library.remedy
    assert "only 64 KiB" in locked.text
    assert "is lo" in interface.text
    assert problems(host(), spans_hosts=False) == []


def test_libfabric_needs_no_verbs_nic(host, monkeypatch):
    monkeypatch.setenv("NVSHMEM_REMOTE_TRANSPORT", "libfabric")
    assert problems(host({"sys/class": None})) == []


def test_nvlink_between_hosts_needs_only_an_imex_channel(host):
    assert problems(host(GB200), spans_hosts=False) == []
    assert problems(host(GB200 | {"dev/nvidia-caps-imex-channels/channel0": ""})) == []


def test_efa_needs_gdrcopy_and_libfabric_but_nothing_of_ibgda(host, monkeypatch):
    machine = host({"proc/driver/nvidia/params": "", "sys/module": None})
    for nic in machine.find("sys/class/infiniband/*"):
        (nic / "device").mkdir()
        (nic / "device/driver").symlink_to("../../../bus/pci/drivers/efa")
    monkeypatch.setenv("NVSHMEM_REMOTE_TRANSPORT", "libfabric")
    assert [each[:3] for each in problems(machine)] == [(Level.ERROR, "EFA", "GDRCopy is missing.")]
    (machine.root / "dev/gdrdrv").touch()
    assert problems(machine) == []
    for library, text in ("libgdrapi", "GDRCopy"), ("libfabric", "libfabric"):
        monkeypatch.setattr(hardware, "has_library", lambda name, gone=library: gone not in name)
        assert [text in each.text for each in problems(machine)] == [True]
    assert job.check_ibgda({0: "NVSHMEM (LIBFABRIC through the CPU proxy)"}).level == Level.NOTE


def test_a_gpu_that_jax_lacks_is_an_error_but_no_gpu_is_not(host):
    def levels(machine, platform=None):
        return [each.level for each in problems(machine, platform, on_gpu=False)]

    assert levels(host()) == [Level.ERROR]
    assert levels(host(), Platform.CPU) == []
    assert levels(host({"bin": None})) == [Level.WARNING, Level.ERROR]  # The PCI bus shows one.
    assert levels(host({"bin": None, "sys/bus": None})) == []
    assert Level.ERROR in levels(host({"bin": None, "sys/bus": None}), Platform.GPU)


def test_kernels_or_an_nvshmem_that_cannot_serve_are_errors(host, monkeypatch):
    def refuse():
        raise RuntimeError("too old")

    machine = host()
    extension.load().heap_loaded_version = lambda: [3, 9, 1]
    ((level, _, text, _),) = problems(machine)
    assert level == Level.ERROR
    assert text.startswith("NVSHMEM 3.9.1 is loaded, but jax_ep was built on 3.5.21")
    monkeypatch.setattr(extension, "load", refuse)
    assert [each[:3] for each in problems(machine)] == [(Level.ERROR, "kernels", "too old")]


def test_versions_must_be_supported_and_alike():
    ours = software.versions()
    assert [each.level for each in software.check_versions({0: ours, 1: ours})] == [Level.OK]
    _, old, mixed = software.check_versions({0: ours | {"jax": "0.9.12"}, 1: ours, 2: ours})
    assert "jax 0.9.12 is not supported" in old.text
    assert mixed.level == Level.ERROR
    assert f"0.9.12 in processes 0; {ours['jax']} in processes 1, 2" in mixed.text
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert old.remedy.split("'")[1] in project["project"]["dependencies"]


def test_the_layout_of_a_job_is_checked():
    assert list(job.check_hosts(list("aabb"))) == []
    assert "2 on a, c; 1 on b" in next(job.check_hosts(list("aabcc"))).text
    assert job.check_peer_access(list("aabb"), 2).level == Level.OK
    assert job.check_peer_access(list("aabb"), 4).level == Level.OK  # NVLink between hosts.
    assert "only runs of 1" in job.check_peer_access(list("abab"), 1).text


def test_processes_without_ibgda_are_named(monkeypatch):
    assert job.check_ibgda({0: "IBGDA", 1: "IBGDA"}).level == Level.OK
    monkeypatch.setenv("NVSHMEM_IB_ENABLE_IBGDA", "0")
    finding = job.check_ibgda({0: "IBGDA", 1: "IBRC"})
    assert "processes 1, which use IBRC" in finding.text
    assert finding.remedy == "Unset NVSHMEM_IB_ENABLE_IBGDA, which is 0."


def test_a_finding_is_said_once_with_its_hosts():
    alike, odd = [0, "driver", "580", ""], [2, "NICs", "Down.", "Mend it."]
    merged = doctor.merge({f"h{n}": [alike, odd] if n else [alike] for n in range(12)})
    assert merged == [
        Finding(Level.OK, "driver", "580"),
        Finding(
            Level.WARNING, "NICs", "On h1, h2, h3, h4, h5, h6, h7, h8 and 3 more: Down.", "Mend it."
        ),
    ]


def survey(grid, seconds):
    """On links that take `seconds(pairs)`, and ten times that between nodes."""

    def probe(pairs):
        far = any(a // grid.ranks_per_node != b // grid.ranks_per_node for a, b in pairs)
        return Outcome([], seconds(pairs) * (10 if far else 1))

    return Surveyor(probe, grid, Rendezvous(1)).run(find_slow=True)


@pytest.mark.parametrize(("count", "per_node"), [(2, 2), (16, 8), (17, 1), (19, 19), (200, 8)])
def test_every_pair_is_probed_once_in_few_steps(count, per_node):
    grid = Grid(count, per_node)
    steps = [grid.pairs(step) for step in grid.steps()]
    assert sorted(itertools.chain(*steps)) == list(itertools.permutations(range(count), 2))
    assert all(len(set(ends)) == len(ends) for step in steps for ends in zip(*step, strict=True))
    assert min(count, 8) <= len(grid.blocks) <= MOST_BLOCKS
    assert len(steps) <= 2 * MOST_BLOCKS * count


@pytest.mark.parametrize(("count", "pair"), [(8, (5, 2)), (256, (77, 200))])
def test_a_slow_pair_is_named_and_marked_in_a_small_matrix(count, pair):
    result = survey(Grid(count, 4), lambda pairs: 3 if pair in pairs else 1)
    _, slow = report.verdicts("latency", result, [f"h{rank // 4}" for rank in range(count)])
    a, b = pair
    assert f"3.0 x the median of its kind, from rank {a} (h{a // 4}) to rank {b} (" in slow.text
    _, text = printed(lambda console: report.show_matrix("Time", result, float, console))
    _, _, *rows = text.strip().splitlines()
    size = result.grid.block_size
    assert (len(rows), text.count("*")) == (min(count, MOST_BLOCKS), 1)
    assert rows[a // size].split()[1 + b // size] == "30*"


def test_neither_the_network_nor_a_hiccup_is_a_slow_link():
    calls = itertools.count()
    assert survey(Grid(8, 4), lambda _: 50 if next(calls) == 9 else 1).slow is None


def test_congestion_is_blamed_on_no_one_pair():
    result = survey(Grid(64, 8), lambda pairs: len(pairs) if (4, 40) in pairs else 1)
    assert (result.slow.cells, result.slow.pair) == ([(1, 10)], None)


@pytest.mark.parametrize(
    ("call", "pair", "damage"), [("dispatch", (1, 2), "swap"), ("combine", (2, 1), "bit")]
)
def test_damage_is_blamed_on_its_pair_and_direction(monkeypatch, call, pair, damage):
    sound = getattr(api, call)

    def faulty(*arguments, **options):
        rows = sound(*arguments, **options)
        flipped = (rows.view(jnp.uint32).at[1, 7].set(rows.view(jnp.uint32)[1, 7] ^ 1)).view("f4")
        spoiled = flipped if damage == "bit" else rows[::-1]
        return jnp.where(jax.lax.axis_index("ep") == pair[1], spoiled, rows)

    monkeypatch.setattr(api, call, faulty)
    mesh, load = Mesh(np.array(jax.devices()[:3]), ("ep",)), Load("latency", 2, 8, chain=1)
    assert Probe(mesh, load.group(mesh, 10), load)([(1, 2)]).damaged == [pair]


def test_a_whole_examination_names_a_corrupted_pair_and_the_proxy(host, monkeypatch):
    """The xla back end poses as two nodes of GPUs."""
    devices, make_group, dispatch = jax.devices()[:4], Load.group, api.dispatch

    def group(*arguments):
        group = make_group(*arguments)
        group._connection = types.SimpleNamespace(ranks_per_node=2, close=lambda: None)
        group._connection.network = "IBRC through the CPU proxy"
        return group

    def faulty(x, plan, **options):
        me = jax.lax.axis_index("ep")
        rows, sources = dispatch((x, jnp.full(x.shape, me)), plan, **options)
        return jnp.where((sources == 3) & (me == 1), -rows, rows)

    loads = [dataclasses.replace(load, chain=1) for load in doctor._CPU_LOADS]
    monkeypatch.setattr(doctor, "_GPU_LOADS", loads)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(Load, "group", group)
    monkeypatch.setattr(api, "dispatch", faulty)
    healthy, text = printed(lambda console: doctor.examine(None, console, host()))
    assert not healthy
    assert text.count("wrong data arrived between 1 pair(s): rank 3 (") == 2
    assert text.count(") to rank 1 (") >= 2
    assert "which use IBRC through the CPU proxy" in text
    assert "A host has 4 ranks, but only runs of 2" in text
    assert "2 error(s)" in text


@pytest.mark.parametrize("what", ["JAX", "group"])
def test_a_failure_to_start_is_reported(host, monkeypatch, what):
    def refuse(*_):
        raise RuntimeError("It [broke].")

    monkeypatch.setattr(*{"JAX": (jax, "devices"), "group": (Load, "group")}[what], refuse)
    healthy, text = printed(lambda console: doctor.examine(Platform.CPU, console, host()))
    assert not healthy
    assert any(line.split()[:2] == ["error", what] for line in text.splitlines())
    assert "It [broke]." in text


def test_a_host_without_a_gpu_passes_with_no_make_believe_matrix(host, monkeypatch):
    monkeypatch.setattr(doctor, "_CPU_LOADS", doctor._CPU_LOADS[:1])
    machine = host({"bin": None, "sys": None})
    healthy, text = printed(lambda console: doctor.examine(None, console, machine))
    assert healthy
    assert "has no NVIDIA GPU" in text
    assert "right from the one rank to itself" in text
    assert "row to column" not in text
