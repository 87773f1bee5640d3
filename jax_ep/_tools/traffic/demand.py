"""What each rank's tokens ask of every other rank."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_ep._tools.bench import routing
from jax_ep._tools.bench.routing import Routing
from jax_ep._tools.traffic.case import Case

Matrix = NDArray[np.int64]
_MOST_SCORES = 2**25  # That the gate draws: one for each token and expert.
_GATE_GROUPS = {Routing.UNIFORM: 1, Routing.GROUP_LIMITED: 8}


class Demand(NamedTuple):
    assignments: Matrix  # [source, rank]
    tokens_by_rank: Matrix  # [source, rank]: the tokens that chose it at least once.
    tokens_by_node: Matrix  # [source, node]
    messages_by_node: Matrix  # [source, node]: that throughput mode fills with those tokens.
    loads: Matrix  # [rank, local expert]: the rows from all sources.


def count(case: Case, expert_ids: Iterable[NDArray[np.int32]]) -> Demand:
    """`expert_ids` has each rank's [tokens, top_k] in turn."""
    rows, message_rows = [], case.buffers("throughput").round_tokens
    loads = np.zeros(case.experts, np.int64)
    for ids in expert_ids:
        valid = (ids >= 0) & (ids < case.experts)
        loads += np.bincount(ids[valid], minlength=case.experts)
        holders = np.sort(np.where(valid, ids // (case.experts // case.ranks), -1))
        by_channel = np.split(holders // case.ranks_per_node, np.cumsum(case.channel_tokens)[:-1])
        visits = np.stack([_count_once_a_token(each, case.nodes) for each in by_channel])
        rows.append(
            (
                np.bincount(holders[holders >= 0], minlength=case.ranks),
                _count_once_a_token(holders, case.ranks),
                visits.sum(0),
                np.maximum(-(-visits // message_rows), 1).sum(0),  # As in pipe_messages.h.
            )
        )
    return Demand._make([*map(np.stack, zip(*rows, strict=True)), loads.reshape(case.ranks, -1)])


def _count_once_a_token(targets: NDArray[np.int32], size: int) -> Matrix:
    """Each token's `targets` are sorted, and -1 is nowhere."""
    return np.bincount(targets[np.diff(targets, prepend=-1) > 0], minlength=size)


def sample(case: Case, kind: Routing) -> Iterator[NDArray[np.int32]]:
    """Each rank's expert ids. A large cluster's ranks draw theirs from one pool of tokens."""
    size = max(_MOST_SCORES // case.experts, 1)
    if kind is Routing.RECORDED:  # One layer, repeated to fill the ranks.
        layer = routing.recorded()[0][0]
        for rank in range(case.ranks):
            yield layer[(rank * case.tokens + np.arange(case.tokens)) % len(layer)]
        return
    if case.ranks * case.tokens <= size:
        yield from routing.sample(kind, (case.ranks, case.tokens, case.top_k), case.experts, 0)
        return
    pool = routing.sample(kind, (1, size, case.top_k), case.experts, 0)[0]
    random = np.random.default_rng(1)
    for _ in range(case.ranks):
        ids = pool[random.choice(size, case.tokens, replace=case.tokens > size)]
        yield _shuffled(case.experts, kind, random)[ids]


def _shuffled(experts: int, kind: Routing, random: np.random.Generator) -> NDArray[np.int32]:
    """Swaps experts that the gate treats alike, lest all ranks share the pool's chance skew."""
    labels = np.arange(experts, dtype=np.int32)
    if kind not in _GATE_GROUPS:
        return labels
    groups = random.permutation(labels.reshape(_GATE_GROUPS[kind], -1))
    return random.permuted(groups, axis=1).ravel()
