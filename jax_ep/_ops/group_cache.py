"""Groups for code that learns its sizes while it is traced."""

import threading
from collections.abc import Hashable
from typing import Any

from jax.sharding import Mesh

from jax_ep._core.checks import positive_int
from jax_ep._core.jax_compat import ambient_mesh, outside_tracing
from jax_ep._ops.group import Group
from jax_ep._runtime.process import THIS_PROCESS

_ONE_AT_A_TIME = threading.Lock()


def get_group(
    axis_name: Hashable | tuple[Hashable, ...],
    *,
    num_experts: int,
    top_k: int,
    hidden: int,
    max_tokens: int,
    mesh: Mesh | None = None,
    **options: Any,
) -> Group:
    """Returns an open group that fits, and makes one if there is none. It may run under `jit`.

    Making one is a meeting of all processes, so all must trace the call, in the same order.

    Args:
        axis_name: As in `Group`.
        num_experts: As in `Group`.
        top_k: As in `Group`.
        hidden: As in `Group`.
        max_tokens: A group for at least as many fits. A new one gets the next power of two.
        mesh: By default, that of `jax.set_mesh` or of `with mesh:`.
        **options: The other arguments of `Group`.
    """
    is_from_context = mesh is None
    if is_from_context and (mesh := ambient_mesh()) is None:
        raise ValueError(
            "`get_group` found no mesh with devices in context. Call `jax.set_mesh(mesh)` before "
            "tracing, or pass `mesh`."
        )
    tokens = positive_int("max_tokens", max_tokens)
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    wanted: dict[str, Any] = {"mesh": mesh, "axis_name": axes, **options}
    wanted |= {"num_experts": num_experts, "top_k": top_k, "hidden": hidden}
    with _ONE_AT_A_TIME, outside_tracing():
        # Take the oldest that fits, so the choice does not depend on when a process traces the
        # call.
        for arguments, group in THIS_PROCESS.cached_groups:
            if arguments == wanted and not group._closed and tokens <= group._config.max_tokens:
                break
        else:
            group = Group(**wanted, max_tokens=1 << (tokens - 1).bit_length())
            THIS_PROCESS.cached_groups.append((wanted, group))
    group._is_from_context |= is_from_context
    return group
