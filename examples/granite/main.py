"""Runs IBM's Granite MoE with its experts sharded: answers prompts, then takes training steps.

pip install '.[granite]'
python examples/granite/main.py                   # This process's GPUs, or 8 CPU devices.
jax-ep launch -n 8 examples/granite/main.py       # A process for each GPU.
"""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import checkpoint
import jax
import numpy as np
import tasks
from model import AXIS, Config
from tokenizers import Tokenizer

import jax_ep

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHAT = (
    "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n"
    "<|start_of_role|>assistant<|end_of_role|>"
)
PROMPTS = [
    "What is a mixture of experts?",
    "Write a Python function that reverses a string.",
    "Name the planets in order from the sun.",
]
TEXTS = [
    "Dispatch sends each token to the ranks that hold its experts.",
    "Combine brings the rows back, and sums them with the router's weights.",
    "A plan says where every row of one routing goes.",
    "Rows that do not fit in one round wait for the next.",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default=MODEL, help="hub name or folder")
    add("--prompt", action="append", help="may be repeated")
    add("--tokens", type=int, default=32, help="to generate for each prompt")
    add("--train-on", type=Path, help="a text file; its lines make one batch")
    add("--steps", type=int, default=3, help="of fine-tuning")
    add("--rate", type=float, default=0.1, help="the learning rate")
    add(
        "--dtype", choices=["float32", "bfloat16"], help="to compute in; by default, float32 on CPU"
    )
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.steps) < 0:
        parser.error("--tokens and --steps must be 0 or more")
    return arguments


def make_mesh(config: Config) -> jax.sharding.Mesh:
    ranks = math.gcd(jax.device_count(), config.num_local_experts)
    if ranks < jax.device_count() and jax.process_count() > 1:
        raise ValueError(
            f"The {jax.device_count()} devices must divide the {config.num_local_experts} experts. "
            f"Use {ranks}."
        )
    return jax.sharding.Mesh(np.array(jax.devices()[:ranks]), (AXIS,))


def run(arguments: argparse.Namespace, say: Callable[[str], None]) -> None:
    lines = arguments.train_on.read_text().splitlines() if arguments.train_on else TEXTS
    if not (lines := [line for line in lines if line.strip()]):
        raise ValueError(f"{arguments.train_on} is empty. Give it a text on each line.")
    folder = checkpoint.find(arguments.model)
    config = checkpoint.read_config(folder)
    tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text())
    questions = arguments.prompt or PROMPTS
    prompts = [tokenizer.encode(CHAT.format(question)).ids for question in questions]
    texts = [[*tokenizer.encode(line).ids, config.eos_token_id] for line in lines]

    mesh = make_mesh(config)
    dtype = arguments.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    most = max(tasks.pad(each, mesh.size)[0].size for each in (prompts, texts)) // mesh.size
    model = checkpoint.load(folder, mesh, most, dtype)
    with (
        model.layers.moe.group as group,
        config.group(mesh, -(-len(prompts) // mesh.size), mode="latency", dtype=dtype) as decoding,
    ):
        say(f"{mesh.size} ranks on {mesh.devices.flat[0].device_kind}, {group.backend} back end")

        answers = tasks.generate(model, prompts, arguments.tokens, decoding)
        for question, answer in zip(questions, answers, strict=True):
            end = [*answer, config.eos_token_id].index(config.eos_token_id)
            say(f"\n> {question}\n{tokenizer.decode(answer[:end])}")

        say("\nstep     loss   busiest rank over the mean, in the worst layer")
        steps = tasks.fine_tune(model, texts, arguments.steps, arguments.rate)
        for number, (loss, loads) in enumerate(steps):
            rows = loads.reshape(len(loads), mesh.size, -1).sum(-1)
            say(f"{number:4d} {loss:8.4f}   {rows.max() / rows.mean():.2f}")


@contextlib.contextmanager
def job() -> Iterator[None]:
    """Joins the other processes. Wrong input ends the program with its message alone."""
    jax_ep.initialize()
    if not jax.distributed.is_initialized():
        jax.config.update("jax_num_cpu_devices", 8)
    try:
        yield
    except (OSError, ValueError) as error:
        sys.exit(str(error))


def main() -> None:
    arguments = parse_arguments()
    with job():
        run(arguments, print if jax.process_index() == 0 else lambda _: None)


if __name__ == "__main__":
    main()
