"""The `jax-ep` command."""

from typing import Annotated

import typer

from jax_ep._runtime import extension
from jax_ep._tools.cli import bench, doctor, launch, traffic
from jax_ep._tools.doctor.software import versions

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

app.command("launch", context_settings={"allow_interspersed_args": False})(launch.command)
app.command("bench")(bench.command)
app.command("doctor")(doctor.command)
app.command("traffic")(traffic.command)


@app.callback(help="Expert-parallel dispatch and combine for JAX.", invoke_without_command=True)
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Say whether the kernels are built.")
    ] = False,
) -> None:
    if version:
        cuda = "with" if extension.is_built() else "without"
        print(f"jax_ep {versions()['jax_ep']}, built {cuda} CUDA")
        raise typer.Exit


def main() -> None:
    app(prog_name="jax-ep")
