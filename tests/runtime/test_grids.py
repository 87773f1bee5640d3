"""How many SMs a call takes."""

import pytest

from jax_ep._runtime import grids
from jax_ep._runtime.grids import Gpus

H200 = Gpus(132, 0)


@pytest.mark.parametrize(
    ("overlaps", "count", "nodes", "throughput"),
    [(False, 8, 1, 100), (True, 1, 1, 100), (True, 4, 1, 32), (True, 8, 1, 16), (False, 16, 2, 16)],
)
def test_a_call_is_narrow_only_where_a_link_or_other_work_has_use_for_the_time(
    overlaps, count, nodes, throughput, monkeypatch
):
    monkeypatch.setattr(grids, "OVERLAPS_CUSTOM_CALLS", overlaps)
    assert grids.choose(None, H200, ranks=count, nodes=nodes) == (throughput, 100)


def test_the_default_leaves_room_for_collectives():
    for sms in range(2, 200):
        most = max(grids.choose(None, Gpus(sms, 0), ranks=1, nodes=1))
        assert most >= 1
        assert sms - most >= min(32, sms // 2)


def test_eight_ranks_fit_on_a_gpu_that_they_share():
    assert grids.choose(None, H200._replace(are_shared=True), ranks=8, nodes=1) == (16, 16)


@pytest.mark.parametrize(("wish", "taken"), [(3, 3), (132, 132), (500, 132)])
def test_a_given_number_holds_in_both_modes(wish, taken):
    assert grids.choose(wish, H200, ranks=16, nodes=2) == (taken, taken)
