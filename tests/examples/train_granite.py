"""Trains a small Granite for 50 steps on a back end, in rounds, and on "xla" in one round.

jax-ep launch -n 8 --share-gpu tests/examples/train_granite.py cuda
"""

import sys
import time
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jax_ep

sys.path.insert(0, str(Path(__file__).parents[2] / "examples/granite"))
import tasks
from model import AXIS, Config, Granite

STEPS, LENGTH, TOLERANCE = 50, 64, 1e-3


def train(mesh, backend, capacity_factor):
    config = Config()
    # Half of the tokens are the same, which makes the routing uneven.
    texts = np.random.default_rng(0).integers(-16, 16, (mesh.size, LENGTH)).clip(0).tolist()
    with config.group(mesh, LENGTH, backend=backend, dtype="float32", timeout=60) as group:
        options = {"capacity_factor": capacity_factor}
        model = nnx.jit(lambda: Granite(config, mesh, group, rngs=nnx.Rngs(0), **options))()
        steps, start = [], time.monotonic()
        for step in tasks.fine_tune(model, texts, STEPS, 0.5):
            if len(steps) % 10 == 0 and jax.process_index() == 0:
                print(f"{backend}: step {len(steps)} at {time.monotonic() - start:.0f} s")
            steps.append(step)
    losses, loads = map(np.array, zip(*steps, strict=True))
    return losses, loads.reshape(STEPS, -1, mesh.size, group.num_local_experts).sum(-1)


def main(backend):
    jax_ep.initialize()
    jax.config.update("jax_default_matmul_precision", "highest")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), (AXIS,))
    (losses, rows), (wanted, _) = train(mesh, backend, 1), train(mesh, "xla", mesh.size)
    error, busiest = abs(losses / wanted - 1).max(), rows.max() / rows.mean()
    print(f"loss {losses[0]:.4f} to {losses[-1]:.4f}, busiest rank {busiest:.2f} times the mean")
    assert busiest > 1, "no step took a second round"
    assert losses[-1] < 0.9 * losses[0], "the model learns too little to show a wrong gradient"
    assert error < TOLERANCE, f"the losses differ by {error:.1e}: {losses} and {wanted}"
    print(f"{backend} matches xla over {STEPS} steps, to {error:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
