"""Each family's options for the layer, and its tensors' names within a decoder layer."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jax_ep._experts.activations import ClampedSwiGLU, Ungated, squared_relu
from jax_ep._routing.routers import GroupLimitedRouter, SigmoidRouter, SoftmaxRouter, SoftplusRouter
from jax_ep.moe._pretrained.config import Config, Sizes

Options = dict[str, Any]
_ACTIVATIONS = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": squared_relu,
}
# Keys by which some models change their block, and the values that change nothing.
_NEUTRAL = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "moe_latent_size": None,
    "n_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
    "scoring_func": "softmax",
    "swiglu_alpha": None,
    "swiglu_limit": None,
    "topk_method": "greedy",
}


@dataclasses.dataclass(frozen=True)
class Family:
    """Experts may be stored one by one, as `experts.N`, or in two stacks."""

    options: Callable[[Config], Options]
    module: str = "mlp."
    owns: tuple[str, ...] = ("",)  # How the names of the block's tensors begin, in the module.
    router: str = "gate.weight"
    others: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By the layer's names.
    shared: str = "shared_experts"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    is_in_out: bool = False  # Whether plain stacks are [E, in, out].
    alternates: bool = False  # Whether the gate's and the up projection's outputs do, in a stack.
    finish: Callable[[dict[str, Any]], dict[str, Any]] = dict

    def read_options(self, config: Config) -> Options:
        options = self.options(config)
        config.assume(**{key: x for key, x in _NEUTRAL.items() if key not in config.asked})
        return options


def _activation(config: Config, key: str = "hidden_act", default: str = "silu") -> Any:
    return _ACTIVATIONS[config.one_of(key, *_ACTIVATIONS, default=default)]


def _mixtral(config: Config) -> Options:
    return {"router": SoftmaxRouter(normalize=True), "activation": _activation(config)}


def _qwen3(config: Config) -> Options:
    router = SoftmaxRouter(normalize=config.get("norm_topk_prob"))
    return {"router": router, "activation": _activation(config)}


def _qwen3_5(config: Config) -> Options:
    shared = config.size("shared_expert_intermediate_size")
    return _mixtral(config) | {"shared_width": shared, "shared_gate": True}


def _qwen3_next(config: Config) -> Options:
    return _qwen3_5(config) | _qwen3(config)


def _group_limited(config: Config) -> GroupLimitedRouter:
    config.assume(scoring_func="sigmoid", topk_method="noaux_tc")
    return GroupLimitedRouter(
        num_groups=config.size("n_group"),
        top_groups=config.size("topk_group"),
        scale=config.get("routed_scaling_factor"),
        normalize=config.get("norm_topk_prob"),
    )


def _deepseek_v3(config: Config) -> Options:
    return {
        "router": _group_limited(config),
        "activation": _activation(config),
        "shared_width": config.get("n_shared_experts") * Sizes.of(config).width,
    }


def _deepseek_v4(config: Config) -> Options:
    config.assume(scoring_func="sqrtsoftplus", topk_method="noaux_tc", n_shared_experts=1)
    return {
        "router": SoftplusRouter(scale=config.get("routed_scaling_factor")),
        "activation": ClampedSwiGLU(limit=config.get("swiglu_limit"), alpha=1.0, shift=0.0),
        "shared_width": Sizes.of(config).width,
    }


def _gpt_oss(config: Config) -> Options:
    limit, alpha = config.get("swiglu_limit", 7.0), config.get("swiglu_alpha", 1.702)
    activation = ClampedSwiGLU(limit=limit, alpha=alpha)
    return {"router": SoftmaxRouter(normalize=True), "activation": activation, "use_bias": True}


def _llama4(config: Config) -> Options:
    options = {"router": SigmoidRouter(), "activation": _activation(config), "weigh_inputs": True}
    return options | {"shared_width": Sizes.of(config).width}


def _nemotron(config: Config) -> Options:
    config.assume(n_shared_experts=1)
    return {
        "router": _group_limited(config),
        "activation": Ungated(_activation(config, "mlp_hidden_act", "relu2")),
        "shared_width": config.size("moe_shared_expert_intermediate_size"),
        "outer_hidden": config.size("hidden_size") if config.get("moe_latent_size", 0) else None,
    }


def _gemma4(config: Config) -> Options:
    config.one_of("enable_moe_block", True, default=False)
    return {
        "router": SoftmaxRouter(normalize=True),
        "activation": _activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        "router_input": True,
        "router_norm": config.get("rms_norm_eps"),
        "routing_scale": True,
    }


def _fold_router_scale(weights: dict[str, Any]) -> dict[str, Any]:
    scale = weights.pop("router_scale").whole().astype(np.float32)[:, None]
    kernel = weights["router_kernel"].whole().astype(np.float32)
    return weights | {"router_kernel": kernel * scale * len(scale) ** -0.5}


_BIAS = {"router_bias": "gate.e_score_correction_bias"}
_GATE = {"shared_gate_kernel": "shared_expert_gate.weight"}
_NUMBERED = "w1", "w3", "w2"

# By the `model_type` of the language model.
FAMILIES = {
    "deepseek_v3": Family(_deepseek_v3, others=_BIAS),
    "deepseek_v4": Family(
        _deepseek_v4, "ffn.", others={"router_bias": "gate.bias"}, projections=_NUMBERED
    ),
    "gemma4_text": Family(
        _gemma4,
        "",
        owns=("router.", "experts."),
        router="router.proj.weight",
        others={"router_scale": "router.scale", "routing_scale": "router.per_expert_scale"},
        finish=_fold_router_scale,
    ),
    "glm4_moe": Family(_deepseek_v3, others=_BIAS),
    "gpt_oss": Family(
        _gpt_oss,
        router="router.weight",
        others={"logit_bias": "router.bias"},
        is_in_out=True,
        alternates=True,
    ),
    "granitemoe": Family(
        _mixtral,
        "block_sparse_moe.",
        router="router.layer.weight",
        stacks=("input_linear.weight", "output_linear.weight"),
    ),
    "kimi_k2": Family(_deepseek_v3, others=_BIAS),
    "llama4_text": Family(
        _llama4, "feed_forward.", router="router.weight", shared="shared_expert", is_in_out=True
    ),
    "mixtral": Family(_mixtral, "block_sparse_moe.", projections=_NUMBERED),
    "nemotron_h": Family(_nemotron, "mixer.", others=_BIAS, projections=("up_proj", "down_proj")),
    "qwen3_5_moe_text": Family(_qwen3_5, others=_GATE, shared="shared_expert"),
    "qwen3_moe": Family(_qwen3),
    "qwen3_next": Family(_qwen3_next, others=_GATE, shared="shared_expert"),
}
LATENT = {"to_latent": "fc1_latent_proj.weight", "from_latent": "fc2_latent_proj.weight"}
