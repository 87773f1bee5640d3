"""Runs this folder's tests again, on the kernels."""

import re
import sys
from pathlib import Path

import pytest
from commands import run

pytestmark = pytest.mark.gpu


def run_tests(selection, *prefix):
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
    output = run([*prefix, *command, "-k", selection], **flags)
    assert re.search(r"^\d+ passed, \d+ deselected", output, re.MULTILINE)
    return output


@pytest.mark.quick
def test_the_experts():
    run_tests("not (beyond_4_gib or test_choice)")


def test_large_offsets():
    run_tests("beyond_4_gib")


def test_memcheck_is_clean():
    sanitizer = ["compute-sanitizer", "--tool=memcheck", "--report-api-errors=no"]
    output = run_tests("same_bits and not beyond_4_gib or other_gpus and bfloat16", *sanitizer)
    assert "ERROR SUMMARY: 0 errors" in output
