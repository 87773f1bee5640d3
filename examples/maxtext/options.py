"""Refuses the MaxText options that `layer.sparse_matmul` would ignore or get wrong."""

import json
import operator
import shlex
from collections.abc import Iterator
from typing import Any

BLOCKS = ("mixtral", "deepseek", "qwen3_moe", "gpt_oss", "llama4", "gemma4")

# For each reason, the options and the one value that each may have.
REQUIRED: dict[str, dict[str, Any]] = {
    "jax_ep replaces `RoutedMoE.sparse_matmul`, which this setting bypasses": {
        "sparse_matmul": True,
        "te_moe_block": False,
        "use_batch_split_schedule": False,
        "use_lineage": False,
        "use_m3_model": False,
    },
    "jax_ep moves the tokens itself": {
        "use_ring_of_experts": False,
        "expert_replicas_per_device": 0,
        "moe_log_max_load_ratio": False,
        "log_required_ragged_buffer_factor": False,
    },
    "jax_ep drops no tokens": {
        "capacity_factor": -1,
        "ragged_buffer_factor": -1,
        "eval_ragged_buffer_factor": -1,
        "first_phase_ragged_buffer_factor": 0,
        "moe_dropless_fallback": None,
    },
    "the experts take no adapters": {"lora.enable_lora": False},
    "the experts and their tokens are not quantised": {
        "quantization": "",
        "moe_quantize_dispatch_fwd_method": "",
        "moe_quantize_dispatch_bwd_method": "",
        "moe_quantize_combine_fwd_method": "",
        "moe_quantize_combine_bwd_method": "",
    },
    "the kernels must be [experts, in, out], with the experts split over the axis `expert`": {
        "custom_mesh_and_rule": "",
        "custom_mesh_and_rule_for_eval": "",
        "shard_exp_on_fsdp": False,
        "use_2d_fsdp_sharding": False,
        "prefetch_fsdp_weights": False,
        "moe_flat_fsdp_weights": False,
        "moe_use_fused_gmm3d": False,
        "moe_unsliced_prefused_wi": False,
    },
}


def check(config: Any) -> None:
    """Names every option that must change, in one error."""
    problems = [
        f"`{name}` is {value!r}, but {reason}. Pass `{name}={_as_argument(required)}`."
        for name, value, reason, required in _mismatches(config)
    ]
    if (block := _read(config, "decoder_block")) not in BLOCKS:
        problems.append(
            f"`decoder_block` is {block!r}, but must be one of {BLOCKS}. Choose a `model_name` "
            "that has one, or use MaxText's own entry point."
        )
    if problems:
        raise ValueError("\n  ".join(["jax_ep cannot run this MaxText config:", *problems]))


def _mismatches(config: Any) -> Iterator[tuple[str, Any, str, Any]]:
    for reason, options in (REQUIRED | _required_by(config)).items():
        for name, required in options.items():
            if (value := _read(config, name)) != required:
                yield name, value, reason, required


def _required_by(config: Any) -> dict[str, dict[str, Any]]:
    """Like `REQUIRED`, where the value depends on the config."""
    rules: dict[str, dict[str, Any]] = {}
    if _read(config, "decoder_block") == "gpt_oss":
        rules["GPT-OSS's gate is a sigmoid"] = {"mlp_activations": ["sigmoid", "linear"]}
    else:
        rules["only GPT-OSS's experts are clamped"] = {"mlp_activations_limit": -1}
        if len(config.mlp_activations) > 1:
            gated = [config.mlp_activations[0], "linear"]
            rules["only the gate has an activation"] = {"mlp_activations": gated}
    if config.attention.startswith("vllm"):
        rules["that brings its own MoE kernel"] = {"attention": "autoselected"}
    return rules


def _read(config: Any, name: str) -> Any:
    value = operator.attrgetter(name)(config)
    return getattr(value, "value", value)  # Of an enum.


def _as_argument(value: Any) -> str:
    return shlex.quote(json.dumps(value, separators=(",", ":")))
