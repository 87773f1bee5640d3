"""Whole models train alike on both back ends, and in FP8. Granite needs Flax and Optax."""

import re
import sys

import pytest
from commands import TESTS, launch, run

SCRIPT = TESTS / "examples/train_granite.py"
LANGUAGE_MODEL = [sys.executable, TESTS.parent / "examples/fp8_language_model.py"]


@pytest.mark.gpu
def test_a_small_granite_trains_on_the_kernels_as_on_xla():
    output = launch("gpu", 8, SCRIPT, "cuda", XLA_FLAGS="--xla_gpu_autotune_level=0")
    assert output.count("cuda matches xla over 50 steps") == 8


@pytest.mark.models
def test_a_small_granite_trains_in_rounds_as_in_one():
    output = run([sys.executable, SCRIPT, "xla"], JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert "xla matches xla over 50 steps" in output


def final_losses(output, steps):
    return [float(loss) for loss in re.findall(rf"step +{steps} +held-out loss (\S+)", output)]


@pytest.mark.gpu
def test_a_language_model_learns_as_well_in_fp8():
    output = run(LANGUAGE_MODEL, XLA_FLAGS="--xla_gpu_autotune_level=0")
    bf16, fp8 = final_losses(output, 1000)
    assert bf16 < 2
    assert fp8 == pytest.approx(bf16, rel=0.01)


@pytest.mark.models
def test_a_tiny_language_model_begins_to_learn_as_well_in_fp8():
    sizes = ["--steps=20", "--batch=2", "--length=32", "--hidden=64", "--depth=1"]
    bf16, fp8 = final_losses(run(LANGUAGE_MODEL + sizes, JAX_PLATFORMS="cpu"), 20)
    assert bf16 < 5.2  # Guessing gives 5.55.
    assert fp8 == pytest.approx(bf16, rel=0.01)
