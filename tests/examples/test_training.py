"""A whole model trains alike on both back ends. The script needs Flax and Optax."""

import sys

import pytest
from commands import TESTS, launch, run

SCRIPT = TESTS / "examples/train_granite.py"


@pytest.mark.gpu
def test_a_small_granite_trains_on_the_kernels_as_on_xla():
    output = launch("gpu", 8, SCRIPT, "cuda", XLA_FLAGS="--xla_gpu_autotune_level=0")
    assert output.count("cuda matches xla over 50 steps") == 8


@pytest.mark.models
def test_a_small_granite_trains_in_rounds_as_in_one():
    output = run([sys.executable, SCRIPT, "xla"], JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert "xla matches xla over 50 steps" in output
