"""What each rank sends to each other, by each scheme. Matrices are [sender, receiver].

The network's counts are exact: tests/conformance/test_network.py holds them against the kernels.
Within a node only rows are counted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_ep._backends import packing
from jax_ep._backends.packing import PackedRow
from jax_ep._core import constants
from jax_ep._tools.traffic.case import DTYPE, Case
from jax_ep._tools.traffic.demand import Demand, Matrix

# A call includes what must precede it: `plan` for dispatch, and the weights for combine.
DISPATCH = "dispatch"
CALLS = (DISPATCH, "combine")
_WEIGHT_BYTES = np.float32().itemsize


class Flow(NamedTuple):
    row_bytes: Matrix
    control_bytes: Matrix
    messages: Matrix


class Flows(NamedTuple):
    nvlink: Flow
    network: Flow


def throughput(case: Case, demand: Demand, call: str) -> Flows:
    """A token crosses to the same local rank in each node, which hands it on."""
    buffers, size = case.buffers("throughput"), case.ranks_per_node
    packed_rows = packing.for_throughput(_row(case, call), buffers, case.nodes > 1)
    crossing = np.repeat(demand.tokens_by_node, size, axis=1)
    launches = len(packed_rows)
    if call == DISPATCH:
        headers = _plan_header_bytes(case, buffers.round_tokens)
        control = headers + crossing * case.top_k * constants.CHOICE_BYTES
        control_posts = case.num_sms + launches  # Each launch greets every node.
    else:
        control = crossing * case.top_k * _WEIGHT_BYTES * launches
        control_posts = case.num_sms * launches
    row_posts = np.repeat(demand.messages_by_node, size, axis=1) * launches

    near, far = _pairs(case)
    local_ranks = np.arange(case.ranks) % size
    by_local_rank = demand.tokens_by_rank.reshape(case.nodes, size, case.ranks).sum(0)
    return Flows(
        _row_by_row(near, _directed(by_local_rank[local_ranks], call), packed_rows),
        _mailboxes(
            far & (local_ranks[:, None] == local_ranks),
            _directed(crossing, call) * sum(packed.bytes for packed in packed_rows),
            control,
            posts=control_posts + _directed(row_posts, call),
        ),
    )


def latency(case: Case, demand: Demand, call: str) -> Flows:
    """A token goes straight to each rank."""
    # Within a node the buffers may be for fewer tokens, but the same rows cross the same links.
    buffers = case.buffers("latency")._replace(latency_tokens=case.tokens)
    packed_rows = packing.for_latency(_row(case, call), buffers, case.tokens)
    if call == DISPATCH:
        control = constants.PLAN_HEADER_BYTES + demand.assignments * constants.REQUEST_BYTES
    else:
        control = demand.assignments * _WEIGHT_BYTES

    near, far = _pairs(case)
    rows = _directed(demand.tokens_by_rank, call)
    return Flows(
        _row_by_row(near, rows, packed_rows),
        _mailboxes(
            far, rows * sum(each.bytes for each in packed_rows), control, posts=1 + len(packed_rows)
        ),
    )


def flat(case: Case, demand: Demand, call: str) -> Flows:
    """An ideal ragged all-to-all: a row for each assignment, with no counts and no signals."""
    sent = _directed(demand.assignments, call) * sum(
        piece.bytes for piece in _row(case, call).pieces
    )

    def over(pairs: Any) -> Flow:
        return Flow(sent * pairs, np.zeros_like(sent), np.minimum(sent, 1) * pairs)

    return Flows(*map(over, _pairs(case)))


SCHEMES: dict[str, Callable[[Case, Demand, str], Flows]] = {
    "throughput": throughput,
    "latency": latency,
    "flat": flat,
}


def _plan_header_bytes(case: Case, round_tokens: int) -> int:
    """What precedes the choices in the `PlanMessage` of all channels."""
    counts = case.num_sms * case.experts // case.nodes
    rounds = sum(-(-tokens // round_tokens) for tokens in case.channel_tokens)
    return counts * constants.EXPERT_COUNT_BYTES + rounds * constants.ROUND_TOKENS_BYTES


def _row(case: Case, call: str) -> PackedRow:
    if case.fp8 and call == DISPATCH:
        return PackedRow.of_fp8(case.hidden, DTYPE.itemsize)
    return PackedRow.of([case.hidden * DTYPE.itemsize])


def _directed(rows: Matrix, call: str) -> Matrix:
    return rows if call == DISPATCH else rows.T


def _pairs(case: Case) -> tuple[Any, Any]:
    """Masks of the other ranks of a rank's node, and of the ranks of other nodes."""
    nodes = np.arange(case.ranks) // case.ranks_per_node
    far = nodes[:, None] != nodes
    return ~far & ~np.eye(case.ranks, dtype=bool), far


def _row_by_row(pairs: Any, rows: Matrix, packed_rows: list[PackedRow]) -> Flow:
    rows = rows * pairs
    width = sum(packed.bytes for packed in packed_rows)
    return Flow(rows * width, np.zeros_like(rows), rows * len(packed_rows))


def _mailboxes(pairs: Any, row_bytes: Matrix, control_bytes: Any, posts: Matrix | int) -> Flow:
    """Each post earns a release, which goes the other way."""
    posted = posts * pairs.astype(np.int64)
    messages = posted + posted.T
    return Flow(
        row_bytes * pairs, control_bytes * pairs + messages * constants.SIGNAL_BYTES, messages
    )
