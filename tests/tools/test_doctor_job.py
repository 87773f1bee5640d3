"""`jax-ep doctor` in real processes. Nothing here asserts a speed."""

import re

import pytest
from commands import JAX_EP, run


@pytest.mark.parametrize(
    ("count", "where", "transport"),
    [
        (2, "--platform=cpu", "XLA collectives"),
        pytest.param(3, "--share-gpu", "Within nodes of 3 rank(s)", marks=pytest.mark.gpu),
    ],
)
def test_the_doctor_checks_and_times_every_pair(count, where, transport):
    output = run([*JAX_EP, "doctor", "-n", count, where])
    assert transport in output
    assert output.count(f"right between all {count * (count - 1)} pairs") == 2
    assert output.count("\n0 error(s)") == 1
    rows = [line.split() for line in re.findall(r"^\d [-\d.e* ]+$", output, re.MULTILINE)]
    assert len(rows) == 2 * count
    for rank, *cells in rows:
        assert cells.pop(int(rank)) == "-"
        assert [float(cell.rstrip("*")) > 0 for cell in cells] == [True] * (count - 1)


def test_a_missing_gpu_that_was_asked_for_fails_the_doctor():
    output = run([*JAX_EP, "doctor", "--platform=gpu"], status=1, CUDA_VISIBLE_DEVICES="")
    assert "JAX has no GPU" in output
