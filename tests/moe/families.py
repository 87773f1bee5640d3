"""Saves a small random model of each family, and what `transformers` makes of its MoE block.

python families.py FOLDER
FOLDER/NAME gets the model and `block.npz`. FOLDER/NAME/gradients is a checkpoint of the same layout
that holds the block's gradients. It needs no JAX.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SMALL = {
    "vocab_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
SMALL |= {"hidden_size": 16, "intermediate_size": 12, "num_experts_per_tok": 2}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DEEPSEEK = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
DEEPSEEK |= {"first_k_dense_replace": 0, "q_lora_rank": 4, "kv_lora_rank": 4}
CONFIGS = {
    "mixtral": (transformers.MixtralConfig, {"num_local_experts": 4}),
    "qwen3": (
        transformers.Qwen3MoeConfig,
        {"num_experts": 8, "moe_intermediate_size": 8, "norm_topk_prob": True},
    ),
    "deepseek": (
        transformers.DeepseekV3Config,
        DEEPSEEK | {"moe_intermediate_size": 8, "n_shared_experts": 2},
    ),
    "deepseek_fp8": (
        transformers.DeepseekV3Config,
        DEEPSEEK | {"moe_intermediate_size": 256, "hidden_size": 384},
    ),
    "gpt_oss": (
        transformers.GptOssConfig,
        {"num_local_experts": 4, "hidden_size": 2880, "swiglu_limit": 1.5},
    ),
    "gpt_oss_mxfp4": (
        transformers.GptOssConfig,
        {"num_local_experts": 4, "hidden_size": 64, "intermediate_size": 32},
    ),
    "llama4": (transformers.Llama4TextConfig, {"num_local_experts": 4, "num_experts_per_tok": 1}),
}


def to_fp8(folder):
    """Rewrites the experts as DeepSeek-V3 stores them, and has `transformers` read that."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "experts" in name]:
        blocks = [size // 128 for size in tensors[name].shape]
        tensors[name + "_scale_inv"] = 2 ** (4 * torch.rand(blocks) - 12)
        tensors[name] = (
            (100 * torch.randn_like(tensors[name])).clamp(-448, 448).to(torch.float8_e4m3fn)
        )
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def to_mxfp4(folder, model):
    """Rewrites the experts as GPT-OSS stores them, and has `transformers` widen them."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {name + "_blocks": blocks, name + "_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return model


def save(name, folder):
    kind, options = CONFIGS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(kind(**SMALL | options))
    hidden = model.config.hidden_size
    for key, tensor in model.state_dict().items():
        torch.nn.init.normal_(tensor, std=0.3 if key.endswith("bias") else hidden**-0.5)
    model.save_pretrained(folder)
    model = (
        to_fp8(folder) if "fp8" in name else to_mxfp4(folder, model) if "mxfp4" in name else model
    )

    layer = model.eval().model.layers[0]
    x = torch.randn(2, 11, hidden, requires_grad=True)
    y = (layer.feed_forward if name == "llama4" else layer.mlp)(x)
    y = (y[0] if isinstance(y, tuple) else y).reshape(x.shape)
    y.sin().sum().backward()
    np.savez(folder / "block.npz", x=x.detach(), y=y.detach(), of_x=x.grad)
    if "fp" not in name:
        for each in model.parameters():
            each.data = torch.zeros_like(each) if each.grad is None else each.grad
        model.save_pretrained(folder / "gradients")


if __name__ == "__main__":
    for family in CONFIGS:
        save(family, Path(sys.argv[1]) / family)
