"""How many SMs a call takes."""

import pytest

from jax_ep._runtime import grids
from jax_ep._runtime.grids import Gpus

H200 = Gpus(132, 0)


def test_only_a_throughput_call_with_work_beside_it_is_narrow():
    assert grids.choose(None, H200, overlaps=False) == (100, 100)
    assert grids.choose(None, H200, overlaps=True) == (16, 100)
    assert grids.choose(None, H200, overlaps=False, has_peers=False) == (132, 100)


def test_the_default_leaves_room_for_collectives():
    for sms in range(2, 200):
        most = max(grids.choose(None, Gpus(sms, 0), overlaps=False))
        assert most >= 1
        assert sms - most >= min(32, sms // 2)


def test_eight_ranks_fit_on_a_gpu_that_they_share():
    assert grids.choose(None, H200._replace(ranks=8), overlaps=False) == (16, 16)


@pytest.mark.parametrize(("wish", "taken"), [(3, 3), (132, 132), (500, 132)])
def test_a_given_number_holds_in_both_modes(wish, taken):
    assert grids.choose(wish, H200, overlaps=True) == (taken, taken)
