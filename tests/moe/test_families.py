"""The recipes of docs/models.md against `transformers`, which runs in a process of its own.

JAX_EP_TORCH_PYTHON names a Python with PyTorch, `transformers` and `accelerate`, if this has none.
"""

import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pages
import pytest
from commands import TESTS, run
from moe_models import SHARDED, assert_close, make_mesh

pytestmark = [pytest.mark.models, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    python = os.environ.get("JAX_EP_TORCH_PYTHON", sys.executable)
    run(
        [python, TESTS / "moe/families.py", folder := tmp_path_factory.mktemp("models")],
        timeout=600,
    )
    return folder


@pytest.fixture(scope="module")
def manual():
    names = {}
    for block in pages.blocks("docs/models.md"):
        exec(block.compile(), names)
    return names


@pytest.mark.parametrize(
    ("model", "recipe", "module"),
    [
        ("mixtral", "mixtral", "block_sparse_moe"),
        ("qwen3", "qwen3_moe", "mlp"),
        ("deepseek", "deepseek_v3", "mlp"),
        ("deepseek_fp8", "deepseek_v3", "mlp"),
        ("gpt_oss", "gpt_oss", "mlp"),
        ("gpt_oss_mxfp4", "gpt_oss", "mlp"),
        ("llama4", "llama4", "feed_forward"),
    ],
)
def test_a_block_is_that_of_transformers(models, manual, model, recipe, module):
    folder, recipe = models / model, manual[recipe]
    config, wanted = json.loads((folder / "config.json").read_text()), np.load(folder / "block.npz")

    def read(folder):
        return manual["read_block"](folder, f"model.layers.0.{module}")

    with jax.set_mesh(make_mesh(fsdp=2, ep=2, tensor=2)):
        layer, params, state = manual["load"](recipe, config, read(folder), 6, **SHARDED)

    def loss(params, x):
        return jnp.sin(y := layer(params, state, x)[0]).sum(), y

    if layer.quantized:  # Rows in FP8 have three bits of mantissa.
        error = jax.jit(loss)(params, wanted["x"])[1] - wanted["y"]
        assert np.linalg.norm(error) < 0.06 * np.linalg.norm(wanted["y"])
        return
    (grads, of_x), y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, wanted["x"])
    assert_close((y, of_x), (wanted["y"], wanted["of_x"]))
    if "mxfp4" not in model:
        found, theirs = layer.export(grads, state), recipe(config, read(folder / "gradients"))[1]
        assert_close([found[name] for name in params], [theirs[name] for name in params])
