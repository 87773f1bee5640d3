"""How a batch is split, and the order in which its parts travel and are multiplied."""

import collections

import numpy as np
import pytest

from jax_ep._core.constants import MAX_LAYER_PARTS
from jax_ep._dropless.parts import Split
from jax_ep._dropless.pipeline import steps


@pytest.mark.parametrize(("tokens", "parts"), [(1, 8), (2, 8), (5, 8), (16, 5), (23, 8)])
def test_the_parts_hold_each_token_once_and_fit_where_the_batch_does(tokens, parts):
    split, x = Split.into_at_most(parts, tokens), np.arange(2 * tokens).reshape(-1, 2)
    pieces = split.cut(x, -1)
    np.testing.assert_array_equal(split.join(pieces), x)
    assert sorted(n for n in np.concatenate(pieces).ravel() if n != -1) == [*x.ravel()]
    assert max(map(len, pieces)) <= tokens
    # So a capacity that holds any routing still does.
    assert split.capacities(7 * tokens) == [7 * len(piece) for piece in pieces]


def test_each_part_has_tokens_from_all_over_the_batch():
    first, middle, last = Split(8, 3).cut(np.arange(8)[:, None])
    assert [[*x.ravel()] for x in (first, middle, last)] == [[0, 4], [1, 2, 5, 6], [3, 7]]


@pytest.mark.parametrize("parts", range(3, MAX_LAYER_PARTS + 1))
@pytest.mark.parametrize(("longer_product", "after"), [(0, 0), (1, 2)], ids=["forward", "backward"])
def test_each_step_has_one_transfer_and_only_the_ends_have_no_product(parts, longer_product, after):
    done, exposed = collections.Counter(), []
    for travelling, *multiplied in steps(Split(64, parts).shares, longer_product, after):
        assert done[travelling] in (0, 3)
        assert travelling not in multiplied
        exposed += [] if multiplied else [travelling]
        done[travelling] += 1
        for job in multiplied:
            assert done[job] in (1, 2) if job < parts else min(map(done.get, range(parts))) >= 3
            done[job] += 1
    assert [done[job] for job in range(parts + after)] == [4] * parts + [1] * after
    assert exposed == ([0] if after else [0, parts - 1])
