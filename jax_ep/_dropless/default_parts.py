"""Into how many parts a batch is split if the user does not say."""

from jax_ep._backends import Backend, scheduling
from jax_ep._backends.cuda import CudaBackend
from jax_ep._core import rates
from jax_ep._core.config import Config
from jax_ep._dropless.parts import Split

_MOST_PARTS = 5
# What the smallest part must have. Each part adds a partly empty tile of rows to every expert's
# products, and the fixed costs of its calls.
_LEAST_ROWS_OF_AN_EXPERT = 512
_LEAST_TOKENS = 256
_EMPTY_ROWS = 64  # Half a tile.
_PART_SECONDS = 120e-6  # Its plan, the trips of its routing weights, and the ends of its products.
_HELD_SMS = 1 / 4  # The share of the SMs that a transfer takes from the products beside it.
_LEAST_GAIN = 0.02


def default_parts(backend: Backend, num_tokens: int, expert_weights: int) -> int:
    """More than one only where whole calls cross a link, and XLA runs other work beside them."""
    if not isinstance(backend, CudaBackend):
        return 1
    config = backend.config

    def is_large_enough(num_parts: int) -> bool:
        tokens = Split(num_tokens, num_parts).turns
        return (
            tokens >= max(_LEAST_TOKENS, backend.shape.latency_tokens + 1)
            and tokens * config.top_k >= _LEAST_ROWS_OF_AN_EXPERT * config.num_local_experts
        )

    def gain(num_parts: int) -> float:
        return _gain_within_a_node(config, Split(num_tokens, num_parts), expert_weights)

    counts = [*filter(is_large_enough, range(2, _MOST_PARTS + 1))]
    if not backend.shape.has_network:  # A network is so slow that every further part gains.
        counts = sorted((count for count in counts if gain(count) >= _LEAST_GAIN), key=gain)
    return counts[-1] if counts and scheduling.overlaps_whole_calls(backend.overlap) else 1


def _gain_within_a_node(config: Config, split: Split, expert_weights: int) -> float:
    """The share of a training step that the parts save, if the routing is even."""
    ranks, row = config.num_ranks, rates.row_seconds(expert_weights)
    products = split.num_tokens * config.top_k * row
    batch_bytes = split.num_tokens * config.hidden * config.dtype.itemsize
    peers = (ranks - 1) * (1 - (1 - 1 / ranks) ** config.top_k)  # Those that a token goes to.
    transfers = 4 * peers * batch_bytes / rates.NVLINK_BYTES_PER_SECOND
    # The weights' gradients hide the last of the four in any case. The others keep an end exposed.
    hidden = min(3 / 4 * transfers * (1 - 1 / sum(split.shares)), products)
    each_further = config.num_local_experts * _EMPTY_ROWS * row + _PART_SECONDS
    cuts_and_joins = 4 * 2 * batch_bytes / rates.MEMORY_BYTES_PER_SECOND
    saved = hidden * (1 - _HELD_SMS) - (split.num_parts - 1) * each_further - cuts_and_joins
    return saved / (products + transfers)
