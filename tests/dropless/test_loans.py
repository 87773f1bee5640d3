"""Which experts are lent, and with how many rows."""

import functools
from importlib import resources

import jax
import numpy as np
import pytest

import jax_ep
from jax_ep._lending.planner import Limits, may_pay, plan_loans

FREE = Limits(8, 2, node_size=8, capacity=10**6, start_rows=0, copy_rows=(0, 0))


@functools.cache
def planner(limits):
    return jax.jit(functools.partial(plan_loans, limits=limits))


def plan(loads, limits):
    """Checks the loans against the limits, and returns them with each rank's rows."""
    loans = jax.tree.map(np.asarray, planner(limits)(np.int32(loads)))
    kept, totals, slots = loads.copy(), loads.sum(1), [[] for _ in loads]
    for step, lender in zip(*np.nonzero(loans.exists), strict=True):
        expert, begin, end, borrower, slot = (x[step, lender] for x in loans)
        assert end == kept[lender, expert]
        assert begin >= 0
        assert borrower != lender
        assert slot == len(slots[borrower]) < limits.spare_slots
        assert not loans.exists[step, borrower]
        assert (loans.exists[step] & (loans.borrower[step] == borrower)).sum() == 1
        slots[borrower].append(expert)
        kept[lender, expert] = begin
        totals[[lender, borrower]] += begin - end, end - begin
    return loans, totals


def log_normal(ranks, seed):
    shares = np.random.default_rng(seed).lognormal(0, 0.8, 256)
    return (shares / shares.sum() * ranks * 32768).astype(int).reshape(ranks, -1)


def test_two_spare_slots_even_out_every_recorded_layer():
    recorded = np.load(resources.files("jax_ep") / "data/granite_routing.npz")["expert_ids"]
    for ids in recorded:
        _, totals = plan(np.bincount(ids.ravel(), minlength=32).reshape(8, 4), FREE)
        assert totals.max() <= 1.01 * totals.mean()


def test_they_even_out_many_ranks_in_as_few_passes():
    limits = FREE._replace(passes=12, node_size=64)
    busiest = [plan(log_normal(64, seed), limits)[1].max() / 32768 for seed in range(9)]
    assert np.median(busiest) < 1.01
    assert max(busiest) < 1.1


def test_no_loan_breaks_a_limit_or_makes_the_busiest_rank_busier():
    limits = FREE._replace(spare_slots=1, node_size=4)
    random = np.random.default_rng(0)
    for _ in range(200):
        loads = (random.integers(0, 9, (8, 3)) ** random.integers(0, 5, (8, 3))) * random.integers(
            0, 2, (8, 3)
        )
        assert plan(loads, limits)[1].max() <= loads.sum(1).max()


@pytest.mark.parametrize(
    ("surplus", "capacity", "borrowers"),
    [(500, 10**6, []), (500, 5100, [1]), (2000, 10**6, [1])],
    ids=["too few rows", "it saves a round", "enough rows"],
)
def test_a_copy_is_made_only_where_it_pays(surplus, capacity, borrowers):
    loads = np.full((8, 2), 2500)
    loads[:2, 0] += surplus, -surplus
    limits = FREE._replace(capacity=capacity, start_rows=300, copy_rows=(300, 8000))
    loans, _ = plan(loads, limits)
    assert loans.borrower[loans.exists].tolist() == borrowers
    assert may_pay(loads, limits) == bool(borrowers)


@pytest.mark.parametrize(("surplus", "crosses"), [(6000, False), (60000, True)])
def test_a_copy_crosses_the_network_only_for_many_more_rows(surplus, crosses):
    loads = np.full((4, 1), 100000)
    loads[:, 0] += surplus, 0, 0, -surplus
    loans, _ = plan(loads, FREE._replace(passes=4, node_size=2, copy_rows=(1000, 8000)))
    assert loans.borrower[loans.exists].tolist() == [3 if crosses else 1]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"spare_slots": -1}, ValueError, "`spare_slots` is -1"),
        ({"spare_slots": True}, TypeError, "`spare_slots` is True"),
        ({"spare_slots": 1.5}, TypeError, "`spare_slots` is 1.5"),
        ({"spare_slots": 1, "counters": True}, ValueError, "would miss the calls that lend"),
    ],
)
def test_a_wrong_option_is_refused(options, error, words):
    mesh, sizes = jax.sharding.Mesh(jax.devices()[:2], ("ep",)), {"top_k": 1, "hidden": 8}
    with pytest.raises(error, match=words):
        jax_ep.Group(mesh, "ep", num_experts=2, max_tokens=1, **sizes, **options)
