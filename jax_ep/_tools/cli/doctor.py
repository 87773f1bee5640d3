"""`jax-ep doctor`."""

import typer
from rich.console import Console

from jax_ep._tools import doctor
from jax_ep._tools.cli import options


def command(
    num_processes: options.ProcessesOption = None,
    platform: options.PlatformOption = None,
    share_gpu: options.ShareOption = False,
) -> None:
    """Check the software, GPUs and network, then send checked traffic between all ranks."""
    with options.errors_as_messages():
        options.start_job(num_processes, platform, share_gpu)
        healthy = doctor.examine(platform, Console(highlight=False, markup=False))
    raise typer.Exit(0 if healthy else 1)
