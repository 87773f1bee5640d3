"""Into how many parts a batch is split if the user does not say."""

from jax_ep._backends import scheduling
from jax_ep._backends.cuda import CudaBackend
from jax_ep._core import rates
from jax_ep._dropless.parts import Split
from jax_ep._ops.group import Group

_MOST_PARTS = 5
# What the smallest part must have. Each part adds a partly empty tile of rows to every expert's
# products, and the fixed costs of its calls.
_LEAST_ROWS_OF_AN_EXPERT = 512
_LEAST_TOKENS = 256
_EMPTY_ROWS = 64  # Half a tile.
_PART_SECONDS = 120e-6  # Its plan, the trips of its routing weights, and the ends of its products.
# What products lose beside transfers, on top of their SMs. This and an SM's rate are fitted to
# benchmarks/node_model.py.
_SLOWDOWN = 0.2
_LEAST_GAIN = 0.02


def default_parts(group: Group, num_tokens: int, expert_weights: int) -> int:
    """More than one only where whole calls cross a link, and XLA runs other work beside them."""
    if not isinstance(backend := group._backend, CudaBackend) or group.num_ranks == 1:
        return 1
    config = backend.config

    def is_large_enough(num_parts: int) -> bool:
        tokens = Split(num_tokens, num_parts).turns
        return (
            tokens >= max(_LEAST_TOKENS, backend.shape.latency_tokens + 1)
            and tokens * config.top_k >= _LEAST_ROWS_OF_AN_EXPERT * config.num_local_experts
        )

    def seconds(num_parts: int) -> float:
        return _step_seconds(group, Split(num_tokens, num_parts), expert_weights)

    counts = [*filter(is_large_enough, range(2, _MOST_PARTS + 1))]
    if not backend.shape.has_network:  # A network is so slow that every further part gains.
        counts = [count for count in counts if seconds(count) <= (1 - _LEAST_GAIN) * seconds(1)]
        counts.sort(key=seconds, reverse=True)
    return counts[-1] if counts and scheduling.overlaps_whole_calls(backend.overlap) else 1


def _step_seconds(group: Group, split: Split, expert_weights: int) -> float:
    """An estimate of a training step within a node, on even routing."""
    config, ranks, row = group._config, group.num_ranks, rates.row_seconds(expert_weights)
    backend = group._for_parts(split.num_parts)._backend
    assert isinstance(backend, CudaBackend)
    sms = backend.shape.num_channels * group._links[1]  # Ranks that share a GPU model whole ones.
    batch_bytes = split.num_tokens * config.hidden * config.dtype.itemsize
    peers = (ranks - 1) * (1 - (1 - 1 / ranks) ** config.top_k)  # Those that a token goes to.
    on_link = peers / rates.NVLINK_BYTES_PER_SECOND
    on_sms = (config.top_k + 1) / (sms * rates.SM_BYTES_PER_SECOND)
    transfers = 3 * batch_bytes * max(on_link, on_sms)  # The weights' gradients hide the fourth.
    products = split.num_tokens * config.top_k * row
    if split.num_parts == 1:
        return products + transfers
    exposed = 1 / sum(split.shares)
    beside = products * (1 + _SLOWDOWN) + transfers * (exposed + (1 - exposed) * sms / rates.SMS)
    each_further = config.num_local_experts * _EMPTY_ROWS * row + _PART_SECONDS
    cuts_and_joins = 4 * 2 * batch_bytes / rates.MEMORY_BYTES_PER_SECOND
    return max(beside, transfers) + (split.num_parts - 1) * each_further + cuts_and_joins
