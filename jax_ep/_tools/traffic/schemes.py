"""What each rank sends to each other, by each scheme. Matrices are [sender, receiver].

The network's counts are exact: tests/conformance/test_network.py holds them against the kernels.
Within a node only rows are counted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_ep._runtime.tuning import MAX_SLOT_BYTES
from jax_ep._tools.traffic.case import Case
from jax_ep._tools.traffic.demand import Demand, Matrix
from jax_ep._tools.traffic.parcels import Parcel

# A call includes what must precede it: `plan` for dispatch, and the weights for combine.
DISPATCH = "dispatch"
CALLS = (DISPATCH, "combine")

# The sizes of csrc/wire/messages.h.
SIGNAL_BYTES = 8
CHOICE_BYTES = 8
CROSSING_BYTES = 8
MANIFEST_BYTES = 16
REQUEST_BYTES = 8
_TALLY_BYTES, _WEIGHT_BYTES = 8, 4


class Flow(NamedTuple):
    row_bytes: Matrix
    control_bytes: Matrix
    messages: Matrix


class Flows(NamedTuple):
    nvlink: Flow
    network: Flow


def throughput(case: Case, demand: Demand, call: str) -> Flows:
    """A token crosses to the rank at its own place in each node, which hands it on."""
    buffers, size = case.buffers("throughput"), case.ranks_per_node
    parcels = _row(case, call).split(buffers["row_bytes"] if case.nodes > 1 else MAX_SLOT_BYTES)
    rounds = [-(-tokens // buffers["round_tokens"]) for tokens in _tokens_by_channel(case)]
    crossing = np.repeat(demand.tokens_by_node, size, axis=1)
    if call == DISPATCH:
        headers = sum(note_header_bytes(case, each) for each in rounds)
        notes = headers + crossing * case.top_k * CHOICE_BYTES
    else:
        notes = crossing * case.top_k * _WEIGHT_BYTES

    near, far = _pairs(case)
    places = np.arange(case.ranks) % size
    by_place = demand.tokens_by_rank.reshape(case.nodes, size, case.ranks).sum(0)
    return Flows(
        _row_by_row(near, _directed(by_place[places], call), parcels),
        _mailboxes(
            far & (places[:, None] == places),
            _directed(crossing, call) * sum(parcel.bytes for parcel in parcels),
            notes,
            posts=case.num_sms + sum(rounds) * len(parcels),
        ),
    )


def latency(case: Case, demand: Demand, call: str) -> Flows:
    """A token goes straight to each rank. A wide row's later parcels take the spare lane."""
    buffers = case.buffers("latency")
    first, *later = _row(case, call).split(buffers["row_bytes"])
    parcels = [first, *(each for p in later for each in p.split(buffers["spare_row_bytes"]))]
    if call == DISPATCH:
        notes = MANIFEST_BYTES + demand.assignments * REQUEST_BYTES
    else:
        notes = demand.assignments * _WEIGHT_BYTES

    near, far = _pairs(case)
    rows = _directed(demand.tokens_by_rank, call)
    return Flows(
        _row_by_row(near, rows, parcels),
        _mailboxes(far, rows * sum(each.bytes for each in parcels), notes, posts=1 + len(parcels)),
    )


def flat(case: Case, demand: Demand, call: str) -> Flows:
    """An ideal ragged all-to-all: a row for each assignment, with no counts and no signals."""
    sent = _directed(demand.assignments, call) * sum(_row(case, call).parts)

    def over(pairs: Any) -> Flow:
        return Flow(sent * pairs, np.zeros_like(sent), np.minimum(sent, 1) * pairs)

    return Flows(*map(over, _pairs(case)))


SCHEMES: dict[str, Callable[[Case, Demand, str], Flows]] = {
    "throughput": throughput,
    "latency": latency,
    "flat": flat,
}


def note_header_bytes(case: Case, rounds: int) -> int:
    """What precedes the choices in a `PlanNote`."""
    return case.experts // case.nodes * _TALLY_BYTES + rounds * CROSSING_BYTES


def _row(case: Case, call: str) -> Parcel:
    return Parcel(case.hidden, case.fp8 and call == DISPATCH)


def _directed(rows: Matrix, call: str) -> Matrix:
    return rows if call == DISPATCH else rows.T


def _tokens_by_channel(case: Case) -> list[int]:
    each = -(-case.tokens // case.num_sms)
    return np.clip(case.tokens - each * np.arange(case.num_sms), 0, each).tolist()


def _pairs(case: Case) -> tuple[Any, Any]:
    """Masks of the other ranks of a rank's node, and of the ranks of other nodes."""
    nodes = np.arange(case.ranks) // case.ranks_per_node
    far = nodes[:, None] != nodes
    return ~far & ~np.eye(case.ranks, dtype=bool), far


def _row_by_row(pairs: Any, rows: Matrix, parcels: list[Parcel]) -> Flow:
    rows = rows * pairs
    width = sum(parcel.bytes for parcel in parcels)
    return Flow(rows * width, np.zeros_like(rows), rows * len(parcels))


def _mailboxes(pairs: Any, row_bytes: Matrix, note_bytes: Any, posts: int) -> Flow:
    """Both ends post alike, even with nothing to say, and each post earns a release."""
    messages = 2 * posts * pairs.astype(np.int64)
    return Flow(row_bytes * pairs, note_bytes * pairs + messages * SIGNAL_BYTES, messages)
