"""What the commands share."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from jax_ep._job import joining
from jax_ep._tools.bench.routing import Routing
from jax_ep._tools.launch import Platform, launch

PlatformOption = Annotated[
    Platform | None, typer.Option(help="By default, GPUs if there are any.", show_default=False)
]
ShareOption = Annotated[
    bool, typer.Option("--share-gpu", help="Put all ranks on one GPU, under a private MPS daemon.")
]
RoutingOption = Annotated[
    Routing,
    typer.Option("--routing", help="group-limited is DeepSeek-V3's gate; recorded is Granite's."),
]
SpareSlotsOption = Annotated[int, typer.Option(min=0, help="As in Group.")]
JsonOption = Annotated[
    Path | None, typer.Option("--json", dir_okay=False, help="Also write the results here.")
]
_CPU_RANKS = 8


def count(help: str, *names: str) -> Any:
    return typer.Option(*names, min=1, help=help, show_default=False)


ProcessesOption = Annotated[
    int | None,
    count(
        "Start this many processes. By default, use this job's devices.", "-n", "--num-processes"
    ),
]


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, OSError) as error:
        print(f"jax-ep: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, ValueError) else 1) from None


def choose_devices(platform: Platform | None) -> None:
    if platform:
        jax.config.update("jax_platforms", "cpu" if platform is Platform.CPU else "cuda,cpu")
    joining.initialize()
    if not jax.distributed.is_initialized() and jax.config.values["jax_num_cpu_devices"] < 0:
        jax.config.update("jax_num_cpu_devices", _CPU_RANKS)


def check_writable(option: str, path: Path | None) -> None:
    if path and not os.access(path.parent, os.W_OK):
        raise ValueError(f"{option} cannot write in {path.parent}. Make that folder first.")


def start_job(num_processes: int | None, platform: Platform | None, share_gpu: bool) -> None:
    """Runs this very command in `num_processes` and exits, or else joins the job that it is in."""
    if joining.PROCESS_ID in os.environ or not (num_processes or share_gpu):
        return choose_devices(platform)
    if not num_processes:
        raise ValueError("--share-gpu needs the number of processes. Add -n 8, say.")
    again = ["-m", "jax_ep", *sys.argv[1:]]
    sys.exit(launch(again, num_processes, platform=platform, share_gpu=share_gpu, tag_first=False))
