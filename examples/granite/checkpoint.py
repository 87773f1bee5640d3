"""Reads a Granite MoE checkpoint in the format of Hugging Face."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model import AXIS, Config, Granite
from safetensors import safe_open

from jax_ep import moe

# From our variables outside the MoE blocks to the checkpoint's tensors, with {} for the layer.
_NAMES = {
    "embed.embedding": "embed_tokens",
    "norm.scale": "norm",
    "layers.attention_norm.scale": "layers.{}.input_layernorm",
    "layers.attention.query.kernel": "layers.{}.self_attn.q_proj",
    "layers.attention.key.kernel": "layers.{}.self_attn.k_proj",
    "layers.attention.value.kernel": "layers.{}.self_attn.v_proj",
    "layers.attention.out.kernel": "layers.{}.self_attn.o_proj",
    "layers.moe_norm.scale": "layers.{}.post_attention_layernorm",
}
_ASSUMED = {
    "model_type": "granitemoe",
    "hidden_act": "silu",
    "attention_bias": False,
    "tie_word_embeddings": True,
    "rope_type": "default",
}


def find(name: str) -> Path:
    """A folder as it is, or a model of the Hugging Face hub, which is downloaded once."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def read_config(folder: Path) -> Config:
    found = json.loads((folder / "config.json").read_text())
    found |= found.get("rope_parameters") or found.get("rope_scaling") or {"rope_type": "default"}
    for name, value in _ASSUMED.items():
        if found.get(name) != value:
            raise ValueError(
                f"{folder}/config.json has `{name}` {found.get(name)!r}, but this example needs "
                f"{value!r}. Use one of the Granite 3 MoE models."
            )
    return Config(**{field.name: found[field.name] for field in dataclasses.fields(Config)})


def load(folder: Path, mesh: Mesh, max_tokens: int, dtype: Any, **options: Any) -> Granite:
    """It computes in `dtype`. `options` go to the MoE layers, which by default store float32."""
    config, tensors = read_config(folder), _open(folder)
    layers = range(config.num_hidden_layers)
    options = {"param_dtype": jnp.float32} | options
    shared: dict[str, Any] = {"mesh": mesh, "group_options": {"mode": "throughput", "dtype": dtype}}
    blocks = [
        moe.from_pretrained(folder, i, AXIS, max_tokens=max_tokens, **shared, **options)
        for i in layers
    ]
    group, arrays = blocks[0][0].group, [params | state for _, params, state in blocks]
    model = nnx.eval_shape(
        lambda: Granite(config, mesh, group, dtype=dtype, rngs=nnx.Rngs(0), **options)
    )

    def read(name: str) -> np.ndarray:
        source = f"model.{_NAMES[name]}.weight"
        if not name.startswith("layers."):
            return tensors(source)
        return np.stack([tensors(source.format(i)).T for i in layers])  # PyTorch has [out, in].

    for path, variable in nnx.to_flat_state(nnx.state(model)):
        if "moe" in path:
            variable.set_value(jnp.stack([each[path[-1]] for each in arrays]))
        else:
            whole, sharding = read(".".join(path)), NamedSharding(mesh, P())
            variable.set_value(jax.make_array_from_process_local_data(sharding, whole))
    return model


def _open(folder: Path) -> Any:
    """Gives a function that reads a tensor by its name."""
    files = [safe_open(path, "numpy") for path in folder.glob("*.safetensors")]
    holders = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (no dict)

    def tensor(name: str) -> Any:
        if name not in holders:
            raise ValueError(f"No *.safetensors in {folder} holds {name}. Download all of them.")
        return holders[name].get_tensor(name)

    return tensor
