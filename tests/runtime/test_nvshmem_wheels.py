"""The rule on NVSHMEM's versions, against its real wheels. They come from the package index."""

import sys
import tomllib

import pytest
from commands import JAX_EP, TESTS, run

from jax_ep._runtime import extension

# PyTorch's, the one before the default, the default, and a later one.
VERSIONS = ["3.4.5", "3.5.21", "3.6.5", "3.7.2"]
CHECK = "from jax_ep._runtime.windows import nvshmem; print('accepted', nvshmem.check_version())"


def test_the_extras_pin_one_version_that_starts_on_roce_and_uses_every_efa_nic():
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    (version,) = {
        requirement.partition("==")[2]
        for extra in ("cuda12", "cuda13")
        for requirement in project["optional-dependencies"][extra]
        if "nvshmem" in requirement
    }
    assert version in VERSIONS
    assert tuple(map(int, version.split("."))) >= (3, 6, 5)


@pytest.mark.wheels
@pytest.mark.parametrize("version", VERSIONS)
def test_only_the_version_that_was_built_on_is_accepted(version, tmp_path):
    native = extension.load()
    built, package = "{}.{}.{}".format(*native.heap_built_version()), "nvidia-nvshmem-cu{}"
    package = package.format(native.cuda_version[0])
    install = "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path
    run([sys.executable, *install, f"{package}=={version}"])
    path = f"{tmp_path}:{extension.__file__.partition('/jax_ep/_')[0]}"

    output = run([sys.executable, "-P", "-c", CHECK], status=int(version != built), PYTHONPATH=path)
    report = " ".join(run([*JAX_EP, "doctor"], PYTHONPATH=path, JAX_PLATFORMS="cpu").split())
    if version == built:
        assert f"accepted {version}" in output
        assert f"NVSHMEM {version}" in report
        return
    for text in (output, report):
        assert f"NVSHMEM {version} is loaded, but jax_ep was built on {built}" in text
        assert f"pip install {package}=={built}" in text
