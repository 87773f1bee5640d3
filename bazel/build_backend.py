"""scikit-build-core, asking for the native build's inputs only where there is an nvcc."""

import os
from typing import Any

from probe_env import CUTLASS_REQUIREMENT, builds_for_hopper, find_toolkit
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _native_requirements() -> list[str]:
    toolkit = find_toolkit()
    if isinstance(toolkit, str):
        return []
    # The oldest supported jaxlib: a module built on it runs with every later one.
    requirements = ["nanobind>=2.9,<4", "jaxlib==0.10.2"]
    if "NVSHMEM_HOME" not in os.environ:
        requirements.append(toolkit.nvshmem_requirement)
    if builds_for_hopper() and "CUTLASS_HOME" not in os.environ:
        requirements.append(CUTLASS_REQUIREMENT)
    return requirements


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _native_requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _native_requirements()
