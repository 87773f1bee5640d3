"""Runs each argument as a `jax-ep` command, in one job: starting its processes takes a while."""

import sys

import jax

from jax_ep._tools.cli import app
from jax_ep._tools.cli.options import choose_devices

if __name__ == "__main__":
    choose_devices(None)
    for command in sys.argv[1:]:
        if jax.process_index() == 0:
            print(f"\n$ jax-ep {command}")
        if status := app(command.split(), standalone_mode=False):
            sys.exit(status)  # The other processes may not know, and would fall out of step.
