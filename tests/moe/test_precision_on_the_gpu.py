"""Only a GPU rounds a float32 product to TF32."""

import re
import sys

import pytest
from commands import TESTS, run

pytestmark = [pytest.mark.gpu, pytest.mark.quick]


def test_the_router_is_exact_on_tensor_cores():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    output = run([*command, TESTS / "moe/test_precision.py"], JAX_PLATFORMS="cuda")
    assert re.search(r"^\d+ passed", output, re.MULTILINE)
