"""Checks a host's driver and GPUs, and how they are wired together."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from jax_ep._runtime.windows import hardware
from jax_ep._tools.doctor.findings import Finding, Level, some
from jax_ep._tools.doctor.machine import Machine

_OLDEST_DRIVER = {12: 525, 13: 580}  # By CUDA's major version.
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_DRIVER_REMEDY = (
    "Install or reload the NVIDIA driver; `dmesg` says why it failed. "
    "A container needs the NVIDIA runtime, as with `docker run --gpus all`."
)


def listed(machine: Machine) -> list[list[str]]:
    """Each GPU's name and driver. Raises as `Machine.nvidia_smi` does."""
    table = machine.nvidia_smi("--query-gpu=name,driver_version", "--format=csv,noheader")
    return [line.rsplit(", ", 1) for line in table.splitlines() if ", " in line]


def count(machine: Machine) -> int:
    """By the driver, or else by the PCI bus, which also shows GPUs that have no driver."""
    with contextlib.suppress(RuntimeError):
        return len(listed(machine))
    return sum(
        machine.read(device / "vendor") == _NVIDIA
        and machine.read(device / "class").startswith(_DISPLAY_CLASS)
        for device in machine.find("sys/bus/pci/devices/*")
    )


def check_driver(machine: Machine, cuda_major: int | None) -> Iterator[Finding]:
    try:
        gpus, problem = listed(machine), "lists no GPU"
    except RuntimeError as error:
        gpus, problem = [], str(error)
    if not gpus:
        yield Finding(Level.WARNING, "driver", f"nvidia-smi {problem}.", _DRIVER_REMEDY)
        return
    driver, names = gpus[0][1], Counter(name for name, _ in gpus)
    kinds = ", ".join(f"{number} x {name}" for name, number in names.items())
    yield Finding(Level.OK, "driver", f"{driver}, with {kinds}")
    needed, major = _OLDEST_DRIVER.get(cuda_major or 0, 0), driver.partition(".")[0]
    if major.isdigit() and int(major) < needed:
        yield Finding(
            Level.WARNING,
            "driver",
            f"The kernels' CUDA {cuda_major} needs driver {needed} or later, not {driver}.",
            "Upgrade it, install NVIDIA's cuda-compat package, or build jax_ep with an older CUDA.",
        )
    if len(gpus) > 1:
        yield _check_nvlink(machine)


def check_imex(machine: Machine) -> Iterator[Finding]:
    has_fabric = machine.search_nvidia_smi(r"ClusterUUID *: [0-]*[1-9a-f]", "-q")
    if has_fabric and not hardware.has_imex_channel(machine.root):
        text = "NVLink joins this host to others, but with no IMEX channel their rows take the NIC."
        remedy = "Run nvidia-imex, and give the job a channel in /dev/nvidia-caps-imex-channels."
        yield Finding(Level.WARNING, "NVLink", text, remedy)


def _check_nvlink(machine: Machine) -> Finding:
    rows = machine.search_nvidia_smi(r"^GPU\d+[ \t]+(.*)$", "topo", "-m")
    if len(rows) < 2:
        return Finding(Level.NOTE, "NVLink", "`nvidia-smi topo -m` does not show the wiring.")
    without = [
        f"{a}-{b}"
        for a, row in enumerate(rows)
        for b, cell in enumerate(row.split()[: len(rows)])
        if a < b and not cell.startswith("NV")
    ]
    if not without:
        return Finding(Level.OK, "NVLink", f"Joins all {len(rows)} GPUs")
    return Finding(
        Level.WARNING,
        "NVLink",
        f"Only PCIe joins GPUs {some(without)}, so their rows will be slow.",
        "If they have NVLink, see `nvidia-smi nvlink --status`, and that nvidia-fabricmanager "
        "runs. If not, keep a group within GPUs that do.",
    )
