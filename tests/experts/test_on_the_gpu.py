"""Runs this folder's tests again, on the kernels."""

import re
import sys
from pathlib import Path

import pytest
from commands import run

pytestmark = pytest.mark.gpu


def run_tests(selection, *prefix, workers=0):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).parent,
    ]
    flags = {"JAX_PLATFORMS": "cuda", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    output = run([*prefix, *command, "-k", selection, "-n", workers], **flags)
    assert re.search(r"^\d+ passed(, \d+ (deselected|warnings?))* in", output, re.MULTILINE)
    return output


@pytest.mark.quick
def test_the_experts():
    run_tests("not (beyond_4_gib or test_choice)", workers=5)


@pytest.mark.alone  # It takes much of the GPU's memory.
def test_large_offsets():
    run_tests("beyond_4_gib")


# The portable case of `in_two_arrays` is left out: with CUDA graphs, the sanitizer itself crashes.
CHECKED = {
    "products": "wherever_it_lies and not beyond_4_gib",
    "products of two arrays": "in_two_arrays and False",
    "portable products": "other_gpus and bfloat16",
    "router": "test_router_kernel and same_bits",
    "decode layer": "test_decode_layer and (odd and sizes or shallow)",
    "quantised decode layer": "test_decode_layer and (mxfp4 or int4 or fp8 and not fp8_)",
    "training in FP8": "test_fp8_steps and not (a_layer_has or 1296) or over_all_parts and sizes0",
}


@pytest.mark.alone  # Beside other jobs, the sanitizer gets too few turns on the GPU.
@pytest.mark.parametrize("selection", CHECKED.values(), ids=CHECKED)
def test_memcheck_is_clean(selection):
    sanitizer = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no"]
    sanitizer += ["--kernel-name", "kns=jax_ep"]  # Checking XLA's own kernels takes long.
    output = run_tests(selection, *sanitizer)
    assert "ERROR SUMMARY: 0 errors" in output
