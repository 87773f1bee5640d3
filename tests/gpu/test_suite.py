"""The conformance suite on the kernels, and the native tests. See run.sh."""

import os
import re

import pytest
from commands import TESTS, launch, run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]
STREAMS_TEST = os.environ.get("JAX_EP_STREAMS_TEST", TESTS.parent / "build/gpu/streams_test")


@pytest.mark.parametrize("processes", [1, 2, 3, 6, 8])
@pytest.mark.parametrize("part", ["not latency", "latency"], ids=["throughput", "latency"])
def test_conformance(processes, part):
    # No signal reaches a test that is stuck in CUDA. A thread can still say where, and end it.
    patience = ["--timeout=60", "--timeout-method=thread"]
    options = ["-v", "--tb=short", "-p", "no:cacheprovider", *patience]
    arguments = ["-m", "pytest", *options, "-k", part, TESTS / "conformance"]
    output = launch(
        "gpu", processes, *arguments, timeout=540, XLA_FLAGS="--xla_gpu_autotune_level=0"
    )
    assert len(re.findall(r"= \d+ passed, \d+ deselected", output)) == processes


def test_several_ranks_in_one_process():
    assert "different_calls_are_a_mismatch" in run([STREAMS_TEST])


def test_memcheck_is_clean():
    output = run(
        ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1", STREAMS_TEST, "small"]
    )
    assert "ERROR SUMMARY: 0 errors" in output
