"""How a batch is split, and the order in which its parts travel and are multiplied."""

import collections

import numpy as np
import pytest

from jax_ep._core.constants import MAX_LAYER_PARTS
from jax_ep._dropless.parts import Split
from jax_ep._dropless.pipeline import BACKWARD, FORWARD, Stage, steps


@pytest.mark.parametrize(("tokens", "parts"), [(1, 8), (2, 8), (5, 8), (16, 5), (23, 8)])
def test_the_parts_hold_each_token_once_and_fit_where_the_batch_does(tokens, parts):
    split, x = Split.into_at_most(parts, tokens), np.arange(2 * tokens).reshape(-1, 2)
    pieces = split.cut(x, -1)
    np.testing.assert_array_equal(split.join(pieces), x)
    assert sorted(n for n in np.concatenate(pieces).ravel() if n != -1) == [*x.ravel()]
    assert max(map(len, pieces)) <= tokens
    # So a capacity that holds any routing still does.
    assert (np.array(split.capacities(7 * tokens)) >= [7 * len(piece) for piece in pieces]).all()


def test_a_capacity_that_just_holds_a_batch_holds_its_parts():
    """With a top-1 choice of eight ranks, a part's load strays as much as it ever does."""
    split, rng = Split(8 * 8192, 3), np.random.default_rng(0)
    for _ in range(20):
        ranks = rng.integers(8, size=(split.num_tokens, 1))
        fullest = [np.bincount(np.ravel(each)).max() for each in split.cut(ranks)]
        assert (np.array(fullest) <= split.capacities(np.bincount(ranks.ravel()).max())).all()


def test_each_part_has_tokens_from_all_over_the_batch():
    first, middle, last = Split(8, 3).cut(np.arange(8)[:, None])
    assert [[*x.ravel()] for x in (first, middle, last)] == [[0, 4], [1, 2, 5, 6], [3, 7]]


@pytest.mark.parametrize("parts", range(3, MAX_LAYER_PARTS + 1))
@pytest.mark.parametrize(
    ("products", "after"), [(FORWARD, 0), (BACKWARD, 2)], ids=["forward", "backward"]
)
def test_each_step_has_one_transfer_and_only_the_ends_have_no_product(parts, products, after):
    done, exposed = collections.defaultdict(list), []
    for (travelling, transfer), *multiplied in steps(Split(64, parts).shares, products, after):
        assert transfer in (Stage.DISPATCH, Stage.COMBINE)
        exposed += [] if multiplied else [travelling]
        done[travelling].append(transfer)
        for job, product in multiplied:
            assert job != travelling
            assert product in products or all(products[1] in done[each] for each in range(parts))
            done[job].append(product)
    whole, last = [Stage.DISPATCH, *products, Stage.COMBINE], [Stage.WEIGHT_GRADIENT]
    assert [done[job] for job in range(parts + after)] == [whole] * parts + [last] * after
    assert exposed == ([0] if after else [0, parts - 1])
