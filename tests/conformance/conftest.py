import pytest

from jax_ep._runtime import tuning


@pytest.fixture(params=["bulk", pytest.param("vector", marks=pytest.mark.kernels)])
def copy_path(request):
    """Runs a test on each of the kernels' two ways of moving a row."""
    with tuning.override(bulk_copies=request.param == "bulk"):
        yield
