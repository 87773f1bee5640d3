"""How checkpoints store a quantised matrix [out, in]."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_ep._core.constants import SCALE_BLOCK
from jax_ep.moe._pretrained.config import Config


class Format(NamedTuple):
    """In its names, {0} is that of the plain tensor, and {1} is that of the tensor's module."""

    name: str  # For the layer's `quantized`.
    values: str
    dtype: Any
    scales: tuple[str, ...]  # Any one of these.
    block: tuple[int, int | None]  # The values that share a scale. None is a whole row.
    packed: tuple[int, ...] = ()  # In 4 bits: how many values an item holds, then any inner axes.
    ignored: tuple[str, ...] = ()


_SCALES = "{0}_scale_inv", "{0}_scale", "{1}.scale"
_FP8 = Format("fp8", "{0}", jnp.float8_e4m3fn, _SCALES, (SCALE_BLOCK, SCALE_BLOCK))
_FP8_BY_CHANNEL = Format("fp8_channel", "{0}", jnp.float8_e4m3fn, ("{0}_scale",), (1, None))
_FP4 = Format("mxfp4", "{0}", jnp.int8, _SCALES, (1, 32), (2,))
_MXFP4 = Format("mxfp4", "{0}_blocks", jnp.uint8, ("{0}_scales",), (1, 32), (32, 16))
_INT4 = Format("int4", "{0}_packed", jnp.int32, ("{0}_scale",), (1, 32), (8,), ("{0}_shape",))


def read_formats(config: Config) -> list[Format]:
    """Those that the model's matrices may have. Any of them may also be plain."""
    if not config.get("quantization_config", None):
        return []
    section = config.section("quantization_config")
    match section.one_of("quant_method", "fp8", "mxfp4", "compressed-tensors"):
        case "fp8":
            return _fp8(section, config.get("expert_dtype", "fp8"))
        case "mxfp4":
            return [_MXFP4]
    return [_compressed_tensors(section)]


def _fp8(section: Config, expert_dtype: str) -> list[Format]:
    section.assume(activation_scheme="dynamic", fmt="e4m3")
    section.one_of("weight_block_size", [SCALE_BLOCK, SCALE_BLOCK])
    is_pow2 = section.one_of("scale_fmt", "float", "ue8m0", default="float") == "ue8m0"
    has_fp4 = section.one_of("expert_dtype", "fp8", "fp4", default=expert_dtype) == "fp4"
    return [_FP8._replace(name="fp8_pow2") if is_pow2 else _FP8] + [_FP4] * has_fp4


def _compressed_tensors(section: Config) -> Format:
    section.assume(transform_config={}, sparsity_config={})
    is_int4 = section.one_of("format", "pack-quantized", "float-quantized") == "pack-quantized"
    groups = section.section("config_groups")
    found = {_scheme(groups.section(name), is_int4) for name in groups.values}
    if len(found) != 1:
        raise ValueError(
            f"{groups.where} has {len(found)} formats, but jax_ep reads models that have one. Use "
            "the model's release in another format."
        )
    return found.pop()


def _scheme(group: Config, is_int4: bool) -> Format:
    weights = group.section("weights")
    weights.assume(symmetric=True, dynamic=False)
    group.assume(output_activations=None)
    if is_int4:
        weights.assume(type="int", num_bits=4, strategy="group", group_size=32)
        group.assume(input_activations=None)
        return _INT4
    weights.assume(type="float", num_bits=8, block_structure=[SCALE_BLOCK, SCALE_BLOCK])
    group.section("input_activations").assume(type="float", num_bits=8, dynamic=True)
    return _FP8 if weights.one_of("strategy", "channel", "block") == "block" else _FP8_BY_CHANNEL
