"""Granite's perplexity on a text, with its experts in each format.

python examples/granite/perplexity.py TEXT_FILE
"""

import argparse
from pathlib import Path

import checkpoint
import jax
import jax.numpy as jnp
import numpy as np
import tasks
from flax import nnx
from main import MODEL, job, make_mesh
from model import Granite
from tokenizers import Tokenizer

FORMATS = "bf16", "fp8", "mxfp4", "int4"
WINDOW = 256  # The text is cut into sequences of this many tokens, which do not see each other.


@nnx.jit
def mean_loss(model: Granite, tokens: jax.Array, is_token: jax.Array) -> jax.Array:
    return tasks.next_token_loss(model, tokens, is_token)[0]


def run(model: str, text: Path, formats: list[str]) -> None:
    folder = checkpoint.find(model)
    mesh = make_mesh(checkpoint.read_config(folder))
    ids = Tokenizer.from_str((folder / "tokenizer.json").read_text()).encode(text.read_text()).ids
    if len(ids) < 2:
        raise ValueError(f"{text} has {len(ids)} tokens, but a perplexity needs at least 2.")
    batch = tasks.pad([ids[at : at + WINDOW] for at in range(0, len(ids), WINDOW)], mesh.size)
    for format in formats:
        options = {"quantized": format != "bf16" and format, "param_dtype": jnp.bfloat16}
        granite = checkpoint.load(folder, mesh, batch[0].size // mesh.size, "bfloat16", **options)
        loss = float(mean_loss(granite, *(tasks.put(x, mesh) for x in batch)))
        if jax.process_index() == 0:
            print(f"{format}: perplexity {np.exp(loss):.2f} on {len(ids)} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a file, which makes one batch")
    parser.add_argument("--model", default=MODEL, help="hub name or folder")
    parser.add_argument("--format", action="append", choices=FORMATS, help="may be repeated")
    arguments = parser.parse_args()
    with job():
        run(arguments.model, arguments.text, arguments.format or list(FORMATS))


if __name__ == "__main__":
    main()
