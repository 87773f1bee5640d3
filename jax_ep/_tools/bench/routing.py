"""Routings to measure with: `[ranks, tokens, top_k]` expert ids, the same in every process."""

import enum
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_ep._core.constants import MAX_TOP_K

RECORDED_EXPERTS = 32
RECORDED_TOP_K = 8
_LIMITS = dict.fromkeys(("tokens", "hidden", "width"), 2**18)
_LIMITS |= {"experts": 2**15, "top_k": MAX_TOP_K, "spare_slots": 2**10}
_GROUPS, _GROUPS_PER_TOKEN = 8, 4  # DeepSeek-V3's gate.


class Routing(enum.StrEnum):
    UNIFORM = "uniform"
    GROUP_LIMITED = "group-limited"
    SKEWED = "skewed"
    RECORDED = "recorded"


def recorded() -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Granite's expert ids and weights, each [8 layers, 2048 tokens, 8]. NOTICE has the credit."""
    with (resources.files("jax_ep") / "data/granite_routing.npz").open("rb") as file:
        trace = np.load(file)
        return trace["expert_ids"].astype(np.int32), trace["weights"].astype(np.float32)


def check(routing: Routing, case: Any) -> None:
    """`case` is that of `bench` or of `traffic`."""
    for name, limit in _LIMITS.items():
        if (value := getattr(case, name)) > limit:
            raise ValueError(
                f"--{name.replace('_', '-')} is {value}, but may be at most {limit}. "
                "Give the size for one rank in one call of one layer."
            )
    experts, top_k = case.experts, case.top_k
    if top_k > experts:
        raise ValueError(f"--top-k is {top_k}, but there are only {experts} experts. Lower it.")
    if routing is Routing.RECORDED and (experts, top_k) != (RECORDED_EXPERTS, RECORDED_TOP_K):
        raise ValueError(
            f"The recorded routing has {RECORDED_EXPERTS} experts and top-{RECORDED_TOP_K}, not "
            f"{experts} and top-{top_k}. Leave out --experts and --top-k."
        )
    reachable = experts // _GROUPS * _GROUPS_PER_TOKEN
    if routing is Routing.GROUP_LIMITED and (experts % _GROUPS or top_k > reachable):
        raise ValueError(
            f"Group-limited routing picks from {_GROUPS_PER_TOKEN} of {_GROUPS} equal groups, "
            f"which {experts} experts with top-{top_k} do not allow. "
            f"Use a larger multiple of {_GROUPS}."
        )


def sample(
    routing: Routing, shape: tuple[int, int, int], experts: int, seed: int
) -> NDArray[np.int32]:
    ranks, tokens, top_k = shape
    if routing is Routing.RECORDED:  # One layer, repeated to fill the ranks.
        layers, _ = recorded()
        return np.resize(layers[seed % len(layers)], shape)

    random = np.random.default_rng(seed)
    scores = random.random((ranks, tokens, experts), np.float32)
    if routing is Routing.SKEWED:  # Zipf's law, with the experts' places drawn at random.
        scores = np.log1p(-scores) * (1 + random.permutation(experts)).astype(np.float32)
    elif routing is Routing.GROUP_LIMITED:  # A group's score is the sum of its best two.
        groups = scores.reshape(ranks, tokens, _GROUPS, -1)
        standing = np.sort(groups)[..., -2:].sum(-1).argsort().argsort()
        groups[standing < _GROUPS - _GROUPS_PER_TOKEN] = -1
    chosen = np.argpartition(-scores, top_k - 1)[..., :top_k]
    order = np.argsort(-np.take_along_axis(scores, chosen, -1))
    return np.take_along_axis(chosen, order, -1).astype(np.int32)
