"""Saves a small random model of each family, and what `transformers` makes of its MoE block.

python families.py FOLDER
FOLDER/NAME gets the model, laid out as on the hub, and `block.npz` for its layer 1. Where there is
a FOLDER/NAME/gradients, that is a checkpoint of the block's gradients. It needs no JAX.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SMALL = {"vocab_size": 8, "num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "eos_token_id": 2}
SMALL |= {"hidden_size": 16, "intermediate_size": 12, "num_experts_per_tok": 2}
QWEN = {"num_experts": 8, "moe_intermediate_size": 8}
QWEN_SHARED = QWEN | {"shared_expert_intermediate_size": 20, "head_dim": 8}
QWEN_SHARED |= {"linear_key_head_dim": 2, "linear_value_head_dim": 2}
GLM = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 8}
GLM |= {"first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
V3 = GLM | {"n_group": 4, "topk_group": 2, "q_lora_rank": 4, "kv_lora_rank": 4}
V3 |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
V4 = {"n_routed_experts": 8, "num_hash_layers": 1, "swiglu_limit": 1.0, "head_dim": 8}
V4 |= {"q_lora_rank": 4, "o_lora_rank": 4, "o_groups": 2, "qk_rope_head_dim": 2}
NEMOTRON = GLM | {"hybrid_override_pattern": "-E", "moe_shared_expert_intermediate_size": 20}
GEMMA = QWEN | {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
BLOCKS = {"hidden_size": 384, "moe_intermediate_size": 256}
V4_BLOCKS = {"hidden_size": 384, "intermediate_size": 256}  # Its name for the experts' width.
NIBBLES = {"hidden_size": 192, "moe_intermediate_size": 64}

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8 |= {"weight_block_size": [128, 128]}
UE8M0 = FP8 | {"scale_fmt": "ue8m0"}


def compressed(format, inputs, **weights):
    group = {"targets": ["Linear"], "input_activations": inputs, "output_activations": None}
    group["weights"] = {"symmetric": True, "dynamic": False, "block_structure": None, **weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


E4M3 = {"type": "float", "num_bits": 8}
BY_TOKEN = E4M3 | {"strategy": "token", "dynamic": True}
BY_CHANNEL = compressed("float-quantized", BY_TOKEN, strategy="channel", **E4M3)
INT4 = compressed("pack-quantized", None, type="int", num_bits=4, strategy="group", group_size=32)


# Each of these draws a matrix in a format, and returns its tensors and what they mean.
def e4m3(shape):
    return (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


def fp8(name, shape, dtype=torch.float32, scales_name="{}.weight_scale_inv"):
    scales = (2 ** (4 * torch.rand([-(-size // 128) for size in shape]) - 13)).to(dtype)
    spread = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
    tensors = {name: e4m3(shape), scales_name.format(name.removesuffix(".weight")): scales}
    return tensors, tensors[name].float() * spread[: shape[0], : shape[1]]


def fp8_e8m0(name, shape):
    return fp8(name, shape, torch.float8_e8m0fnu)


def fp8_by_channel(name, shape):
    values, scales = e4m3(shape), (2 ** (4 * torch.rand(shape[0], 1) - 11)).bfloat16()
    return {name: values, name + "_scale": scales}, values.float() * scales.float()


def fp4_and_fp8(name, shape):
    if "shared" in name:
        return fp8(name, shape, torch.float8_e8m0fnu, "{}.scale")
    values = torch.randint(-128, 128, (shape[0], shape[1] // 2), dtype=torch.int8)
    scales = (2.0 ** torch.randint(-7, -3, (shape[0], shape[1] // 32))).to(torch.float8_e8m0fnu)
    tensors = {name: values, name.removesuffix("weight") + "scale": scales}
    return tensors, Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def mxfp4(name, shape):
    blocks = torch.randint(256, (shape[0], shape[2], shape[1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
    tensors = {name + "_blocks": blocks, name + "_scales": scales}
    return tensors, convert_moe_packed_tensors(blocks, scales).float()


def int4(name, shape):
    """As compressed-tensors packs it: eight to a word, the first lowest, each with 8 added."""
    values = torch.randint(-8, 8, shape)
    scales = (2 ** (3 * torch.rand(shape[0], shape[1] // 32) - 7)).bfloat16()
    packed = ((values + 8).reshape(shape[0], -1, 8) << 4 * torch.arange(8)).sum(-1).int()
    tensors = {"_packed": packed, "_scale": scales, "_shape": torch.tensor(shape)}
    meaning = values * scales.float().repeat_interleave(32, 1)
    return {name + ending: x for ending, x in tensors.items()}, meaning


# A model's type and sizes, and for quantised ones: its config, its format and which matrices.
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "granite": ("granitemoe", {"num_local_experts": 4}),
    "qwen3": ("qwen3_moe", QWEN | {"norm_topk_prob": False}),
    "qwen3_fp8": (
        "qwen3_moe",  # Blocks do not divide this width.
        QWEN | BLOCKS | {"moe_intermediate_size": 160, "norm_topk_prob": True},
        (FP8, fp8, "experts"),
    ),
    "qwen3_next": ("qwen3_next", QWEN_SHARED),
    "qwen3_5": ("qwen3_5_moe_text", QWEN_SHARED),
    "deepseek_v3": ("deepseek_v3", V3 | {"n_shared_experts": 2}),
    "deepseek_v3_fp8": ("deepseek_v3", V3 | BLOCKS, (FP8, fp8, "experts")),
    "deepseek_v3_1_fp8": ("deepseek_v3", V3 | BLOCKS, (UE8M0, fp8_e8m0, "experts")),
    "deepseek_v4": ("deepseek_v4", V4),
    "deepseek_v4_fp4": ("deepseek_v4", V4 | V4_BLOCKS, (UE8M0, fp4_and_fp8, "experts")),
    "kimi_k2_int4": (
        "deepseek_v3",
        V3 | NIBBLES | {"n_group": 1, "topk_group": 1},
        (INT4, int4, ".experts"),
    ),
    "glm4_5": ("glm4_moe", GLM),
    "glm4_5_fp8": ("glm4_moe", GLM | NIBBLES, (BY_CHANNEL, fp8_by_channel, "experts")),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "swiglu_limit": 1.5}),
    "gpt_oss_mxfp4": (
        "gpt_oss",
        {"num_local_experts": 4, "hidden_size": 192, "intermediate_size": 64},
        ({"quant_method": "mxfp4"}, mxfp4, "experts"),
    ),
    "llama4": (
        "llama4_text",  # Square, so that no shape would betray a transposed matrix.
        {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size": 16},
    ),
    "nemotron3_nano": ("nemotron_h", NEMOTRON),
    "nemotron3_super": ("nemotron_h", NEMOTRON | {"moe_latent_size": 12}),
    "gemma4": ("gemma4_text", GEMMA | {"head_dim": 8, "global_head_dim": 8}),
}
WITH_GRADIENTS = "mixtral", "deepseek_v3", "gpt_oss", "llama4"
# The hub has these inside a model that also sees: its type, and how the tensors' names begin.
WRAPPED = {
    "qwen3_5": ("qwen3_5_moe", "model.language_model."),
    "llama4": ("llama4", "language_model.model."),
    "gemma4": ("gemma4", "model.language_model."),
}


def saved(name, model, folder):
    """`save_pretrained` restores the published layout, except that Qwen3.5's has stacks."""
    model.save_pretrained(folder, save_original_format=name != "qwen3_5")
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def publish(name, tensors, folder, quantization=None):
    """Deals the tensors out to two files, so that a matrix and its scales lie apart."""
    config = json.loads((folder / "config.json").read_text())
    if name in WRAPPED:
        config = {"model_type": WRAPPED[name][0], "text_config": config}
        tensors = {key.replace("model.", WRAPPED[name][1], 1): x for key, x in tensors.items()}
    if name.startswith("deepseek_v4"):
        tensors = {key.removeprefix("model."): x for key, x in tensors.items()}
    config |= {"quantization_config": quantization} if quantization else {}
    config |= {"model_type": "kimi_k2"} if name.startswith("kimi") else {}
    config |= {"expert_dtype": "fp4"} if name == "deepseek_v4_fp4" else {}
    (folder / "config.json").write_text(json.dumps(config))

    (folder / "model.safetensors").unlink()
    holders = {key: f"model-{n % 2}.safetensors" for n, key in enumerate(sorted(tensors))}
    for file in set(holders.values()):
        own = {key: x.contiguous() for key, x in tensors.items() if holders[key] == file}
        safetensors.torch.save_file(own, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": holders}))


def quantize(tensors, folder, draw, chosen):
    """Replaces layer 1's matrices in `tensors`. Returns a model with what the new ones mean."""
    plain = dict(tensors)
    for key in sorted(plain):
        if "layers.1." in key and chosen in key and not key.endswith("bias"):
            stored, plain[key] = draw(key, tensors.pop(key).shape)
            tensors |= stored
    plain = {key: x.contiguous() for key, x in plain.items()}
    safetensors.torch.save_file(plain, folder / "model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, disable_mmap=True
    )


def run_block(name, layer, x):
    """The result, and any further input of the call."""
    if name == "gemma4":
        residual = 3 * torch.randn_like(x)
        _, weights, ids = layer.router(residual.flatten(0, 1))
        return layer.experts(x.flatten(0, 1), ids, weights), {"router_input": residual}
    modules = "mlp", "block_sparse_moe", "feed_forward", "mixer"
    y = next(getattr(layer, module) for module in modules if hasattr(layer, module))(x)
    return y[0] if isinstance(y, tuple) else y, {}


def save(name, folder, kind, sizes, quantization=None):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            std = 0.3 if tensor.ndim == 1 else config.hidden_size**-0.5
            tensor.copy_(std * torch.randn_like(tensor))
    tensors = saved(name, model.bfloat16(), folder)
    model = quantize(tensors, folder, *quantization[1:]) if quantization else model.float()
    publish(name, tensors, folder, quantization and quantization[0])

    x = torch.randn(2, 11, config.hidden_size, requires_grad=True)
    y, inputs = run_block(name, model.eval().model.layers[1], x)
    y.sin().sum().backward()
    np.savez(folder / "block.npz", x=x.detach(), y=y.detach().view_as(x), of_x=x.grad, **inputs)
    if name in WITH_GRADIENTS:
        for each in model.parameters():
            each.data = torch.zeros_like(each) if each.grad is None else each.grad
        publish(name, saved(name, model, folder / "gradients"), folder / "gradients")


if __name__ == "__main__":
    for model_name, description in MODELS.items():
        save(model_name, Path(sys.argv[1]) / model_name, *description)
