"""`jax-ep doctor`."""

import typer
from rich.console import Console

from jax_ep._tools import doctor
from jax_ep._tools.cli.options import (
    PlatformOption,
    ProcessesOption,
    ShareOption,
    choose_devices,
    errors_as_messages,
    rerun_as_job,
)


def command(
    num_processes: ProcessesOption = None,
    platform: PlatformOption = None,
    share_gpu: ShareOption = False,
) -> None:
    """Check the software, GPUs and network, then send checked traffic between all ranks."""
    with errors_as_messages():
        rerun_as_job(num_processes, platform, share_gpu)
        choose_devices(platform)
        healthy = doctor.examine(platform, Console(highlight=False, markup=False))
    raise typer.Exit(0 if healthy else 1)
