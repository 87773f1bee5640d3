"""MaxText's trainer, with its MoE layers on jax_ep. It takes MaxText's own arguments.

python examples/maxtext/train.py CONFIG.yml key=value ...
jax-ep launch -n 8 examples/maxtext/train.py CONFIG.yml hardware=gpu ici_expert_parallelism=8
"""

import os
from typing import Any

# MaxText reads this as it is imported. Its clients for Google Cloud are not in requirements.txt.
os.environ.setdefault("DECOUPLE_GCLOUD", "TRUE")

import layer
import options
from absl import app
from maxtext.layers import moe
from maxtext.trainers.pre_train import train as trainer
from maxtext.utils import train_utils

import jax_ep


def plug_in() -> None:
    validate = train_utils.validate_train_config

    def validate_for_jax_ep(config: Any) -> None:
        options.check(config)
        validate(config)

    train_utils.validate_train_config = validate_for_jax_ep
    moe.RoutedMoE.sparse_matmul = layer.sparse_matmul


def main(arguments: list[str]) -> None:
    jax_ep.initialize()
    # Or MaxText would look for a cloud's cluster. Its launchers for GPUs set this variable.
    skip = "skip_jax_distributed_system="
    if "JAX_COORDINATOR_IP" not in os.environ and not any(a.startswith(skip) for a in arguments):
        arguments = [*arguments, skip + "true"]
    plug_in()
    trainer.main(arguments)


if __name__ == "__main__":
    app.run(main)
