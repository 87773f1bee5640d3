"""An H100's rates, for rules that weigh work against bytes. No rule depends on a timing."""

NVLINK_BYTES_PER_SECOND = 400e9
NETWORK_BYTES_PER_SECOND = 50e9
MEMORY_BYTES_PER_SECOND = 3e12
SM_BYTES_PER_SECOND = 25e9  # Of a transfer's tokens and rows, between products.
SMS = 132
_OPERATIONS_PER_SECOND = 700e12


def row_seconds(weights: int) -> float:
    """A row's time in a training step, which is six operations for each of an expert's weights."""
    return 6 * weights / _OPERATIONS_PER_SECOND
