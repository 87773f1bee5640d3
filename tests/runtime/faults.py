"""A job whose last rank fails. Usage: faults.py MOMENT FAULT TIMEOUT"""

import os
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
from harness import Ranks, on_gpu

import jax_ep
from jax_ep._job.rendezvous import Rendezvous

MOMENT, FAULT, TIMEOUT = sys.argv[1], sys.argv[2], float(sys.argv[3])
RANK = int(os.environ.get("JAX_EP_PROCESS_ID") or os.environ["OMPI_COMM_WORLD_RANK"])
SIZE = int(os.environ.get("JAX_EP_NUM_PROCESSES") or os.environ["OMPI_COMM_WORLD_SIZE"])
FAULTS = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "late": lambda: time.sleep(120),
    "exits-0": sys.exit,
    "exits-3": lambda: sys.exit(3),
    "raises": lambda: 1 / 0,
    "skips": lambda: None,
}


def strikes(moment, pause=0):
    if moment != MOMENT or RANK != SIZE - 1:
        return False
    print(f"fault at {time.time()}", flush=True)
    time.sleep(pause)
    FAULTS[FAULT]()
    return True


def strike_after_meeting(purpose):
    """Leaves the peers in the step of making a group that follows it."""
    gather = Rendezvous.gather

    def gather_and_strike(self, theirs, value=None):
        values = gather(self, theirs, value)
        if theirs == purpose:
            strikes("in-group")
        return values

    Rendezvous.gather = gather_and_strike


def main():
    if "JAX_EP_PROCESS_ID" in os.environ:
        subprocess.Popen(["sleep", "120"], start_new_session=True)  # It must not be left behind.
    strikes("before-initialize")
    if MOMENT == "in-initialize":  # Which lasts, since rank 0 is late.
        threading.Timer(0.5, strikes, [MOMENT]).start()
        time.sleep(120 * (RANK == 0))
    jax_ep.initialize()

    ranks = Ranks(jax.device_count())  # Before the group, whose timeout is then the last one set.
    strike_after_meeting("count their GPUs" if on_gpu() else "make a group")
    ranks.meet("start")
    strikes("before-group")
    options = {"num_experts": SIZE, "top_k": 1, "hidden": 8, "max_tokens": 4, "timeout": TIMEOUT}
    with jax_ep.Group(ranks.mesh, "ep", backend="cuda" if on_gpu() else "xla", **options) as group:
        ids = ranks.put(np.zeros((SIZE, 4, 1), np.int32))
        plan = jax.jit(ranks.mapped(lambda ids: jax_ep.plan(ids, group).counts))
        plan = plan.lower(ids).compile()
        ranks.meet("compile")
        # The victim's GPU is idle, and it dies when the others' kernels have nearly given up:
        # killing a process whose kernel runs could harm the others on a shared GPU.
        pause = TIMEOUT - 1 if on_gpu() and FAULT == "killed" else 0
        for call in (1, 2, 3):
            if not strikes(f"call-{call}", pause):
                jax.block_until_ready(plan(ids))
        strikes("before-close")


if __name__ == "__main__":
    main()
