"""Long runs, leaks and exhaustion. They read the whole GPU's free memory, so they need it alone."""

import re

import pytest
import soak
from commands import TESTS, launch
from harness import Setup

import jax_ep

SCRIPTS = TESTS / "runtime/scripts.py"
TINY = {"mix": {Setup(): (1, [5])}, "rounds": 10}


@pytest.mark.gpu
@pytest.mark.alone
def test_a_hundred_thousand_random_calls_are_exact_with_flat_memory():
    output = launch("gpu", 8, soak.__file__, 100_000, XLA_FLAGS="--xla_gpu_autotune_level=0")
    calls = re.findall(r"exact: (\d+) calls", output)
    assert len(calls) == output.count("growth over 10 samples") == 8
    assert min(map(int, calls)) >= 100_000


def test_a_short_soak_is_exact_with_flat_memory(capsys):
    soak.memory.assert_flat(soak.soak(600, **TINY), host_slack=16 * 2**20, device_slack=0)
    assert "exact: 600 calls" in capsys.readouterr().out


def test_the_soak_sees_one_lost_row(monkeypatch):
    dispatch = jax_ep.dispatch
    monkeypatch.setattr(jax_ep, "dispatch", lambda *xs: dispatch(*xs).at[0].set(0))
    with pytest.raises(AssertionError, match="wrong values before round 10"):
        soak.soak(30, **TINY)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("processes", [1, 2])
def test_making_and_closing_groups_leaks_nothing(processes):
    output = launch("gpu", processes, SCRIPTS, "make_and_close_groups", 120)
    assert output.count("growth over 12 samples") == processes
    assert output.count("exact") == 2 * processes


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("processes", [1, 2])
def test_out_of_memory_gives_the_bytes_and_the_remedy_and_the_job_goes_on(processes):
    pool = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    pool["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(0.8 / processes)
    output = launch("gpu", processes, SCRIPTS, "run_out_of_memory", timeout=90, **pool)
    errors = re.findall(r"raised: .*? (\d+) bytes.*XLA_PYTHON_CLIENT_MEM_FRACTION", output)
    assert len(errors) == processes
    assert all(int(size) > processes * 2**21 * 8192 * 2 for size in errors)
    assert output.count("exact") == 3 * processes
