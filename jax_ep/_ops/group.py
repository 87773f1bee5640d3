"""The ranks that share a set of experts."""

import contextlib
import dataclasses
import warnings
from collections.abc import Hashable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jax_ep._backends import Backend, scheduling
from jax_ep._backends.cuda import CudaBackend
from jax_ep._backends.xla import XlaBackend
from jax_ep._core.checks import is_positive_number
from jax_ep._core.config import DEFAULT_TIMEOUT, Config, make_config, set_up_timeout
from jax_ep._core.jax_compat import is_compile_only
from jax_ep._job.launcher_notes import Deadline
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._runtime import grids, topology, tuning
from jax_ep._runtime.connection import Connection, Counters, compile_only_shape

_NO_GROUP = 0  # No open group has this id, so a program that names it fails on real GPUs at once.


class Group:
    """The ranks along `axis_name` of `mesh`, and their buffers.

    Every process makes it, outside `jit`. Other mesh axes make independent copies of the group.
    Expert `e` lives on rank `e // num_local_experts`. On compile-only devices, from
    `jax.experimental.topologies`, a group allocates nothing and needs no other process.

    Args:
        mesh: The mesh of the `shard_map` in which the group is used.
        axis_name: One of its axes, or a tuple of them with the slowest first.
        num_experts: Experts on all ranks together, a multiple of the number of ranks.
        top_k: Experts that each token chooses.
        hidden: With `dtype`, the row that buffers are sized for. Wider rows work, more slowly.
        max_tokens: The most tokens that one rank passes to a call.
        backend: "cuda" for the kernels, or "xla" for plain collectives on any device. "auto" takes
            the kernels if they can serve every rank, and warns if GPUs end up without them.
        mode: "throughput" for training and prefill, "latency" for decoding, or "auto", which
            holds buffers for both and takes the faster for a call's tokens.
        ranks_per_node: A divisor of the number of ranks. By default it is discovered. A smaller
            value sends local peers over the network path.
        dtype: See `hidden`.
        num_sms: The most SMs that a call may occupy. By default, all but those that XLA's
            collectives need. In throughput mode it is 16 across nodes or with `overlap`, and
            otherwise all if the group has one rank.
            Within a node, the parts of a layer that overlap take at most a quarter of the SMs.
        overlap: Whether other work is meant to run beside the calls within a node, too. A
            throughput call then takes few SMs, and a latency call holds none while it waits.
            Alone, both are slower. Across nodes, calls always behave so.
        timeout: Seconds that a wait for a peer may last.
        counters: Whether the kernels time their waits and count loads, for `counters()`.
        spare_slots: The experts that a rank can borrow beside its own. In each call, `expert_mlp`
            and the layer then lend the busiest experts to the idlest ranks. It doubles the buffers.
        on_lost_rank: With "exit", a rank that misses a deadline ends every process. With
            "continue", the others leave it out, and the tokens that need it give NaN. That takes
            `mode="latency"`, the kernels, and a process for each GPU.
    """

    def __init__(
        self,
        mesh: Mesh,
        axis_name: Hashable | tuple[Hashable, ...],
        *,
        num_experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        backend: Literal["auto", "cuda", "xla"] = "auto",
        mode: Literal["auto", "throughput", "latency"] = "auto",
        ranks_per_node: int | None = None,
        dtype: jax.typing.DTypeLike = jnp.bfloat16,
        num_sms: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        counters: bool = False,
        overlap: bool = False,
        spare_slots: int = 0,
        on_lost_rank: Literal["exit", "continue"] = "exit",
    ) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f"`mesh` is a {type(mesh).__name__}, but a group needs a jax.sharding.Mesh with "
                "devices. Make one with `jax.sharding.Mesh(jax.devices(), ('ep',))`."
            )
        seconds = timeout if is_positive_number(timeout) else DEFAULT_TIMEOUT
        seconds = set_up_timeout(seconds, on_lost_rank)
        alone = is_compile_only(mesh) or not topology.spans_processes(mesh.devices.flat)
        rendezvous = Rendezvous(seconds, alone=alone)

        def describe() -> dict[str, str]:
            self._config = make_config(
                mesh,
                axis_name,
                num_experts=num_experts,
                top_k=top_k,
                hidden=hidden,
                max_tokens=max_tokens,
                backend=backend,
                mode=mode,
                ranks_per_node=ranks_per_node,
                dtype=dtype,
                num_sms=num_sms,
                timeout=timeout,
                counters=counters,
                overlap=overlap,
                spare_slots=spare_slots,
                on_lost_rank=on_lost_rank,
            )
            return self._config.describe() | {"tuning": str(dataclasses.asdict(tuning.current()))}

        self._on_close = contextlib.ExitStack()
        with contextlib.ExitStack() as once_made:
            if not alone:
                once_made.callback(Deadline(seconds).lift)
            _check_agreement(rendezvous.attempt("make a group", describe))
            self._backend, self._connection = _connect(self._config, rendezvous)
            self._inner: list[Group] = []
            self._slots, self._narrow = self._make_slots(), self._make_narrow()
            if not alone:
                needs_all = not self._config.can_lose_ranks
                self._on_close.callback(Deadline(timeout, needs_all=needs_all).lift)
        self._closed = False
        self._programs: dict[Hashable, Any] = {}  # What `moe` has compiled for this group.
        self._is_from_context = False  # Whether `get_group` took its mesh from there.

    def _make_slots(self) -> "Group | None":
        """The group in which each rank's spare slots count as experts, after its own."""
        config = self._config
        if not config.spare_slots or config.num_ranks == 1:
            return None
        return self._add_inner(num_experts=config.num_experts + self.num_ranks * config.spare_slots)

    def _make_narrow(self) -> "Group | None":
        """A group for a layer's parts, if this one's calls leave too few SMs to the products."""
        backend = self._backend
        if not isinstance(backend, CudaBackend) or self.num_ranks == 1:
            return None
        shape, gpu = backend.shape, self._config.mesh.devices.flat[0]
        sms = grids.beside_products(
            self._connection.num_sms if self._connection else gpu.core_count
        )
        is_wide = shape.throughput_tokens and not shape.has_network and shape.num_channels > sms
        if is_wide and scheduling.overlaps_whole_calls(backend.overlap):
            return self._add_inner(mode="throughput", num_sms=sms)
        return None

    def _for_parts(self, num_parts: int) -> "Group":
        return self._narrow if self._narrow and num_parts > 1 else self

    def _add_inner(self, **changes: Any) -> "Group":
        """A group like this one, which is closed with it."""
        options: dict[str, Any] = vars(self._config) | {"backend": self.backend, "spare_slots": 0}
        try:
            self._inner.append(Group(**options | changes))
        except (ValueError, RuntimeError):  # Every process raises these.
            self._close_all()
            raise
        return self._inner[-1]

    def _close_all(self) -> None:
        with contextlib.ExitStack() as stack:
            for group in self._inner:
                stack.enter_context(group)
            if self._connection:
                self._connection.close()

    @property
    def _links(self) -> tuple[int, int]:
        """The ranks in a node, and the most that share a GPU."""
        if self._connection:
            return self._connection.ranks_per_node, self._connection.ranks_per_gpu
        config = self._config
        return config.ranks_per_node or topology.host_size(config.mesh, config.axis_name), 1

    @property
    def backend(self) -> str:
        """The back end in use: "cuda" or "xla"."""
        return "cuda" if isinstance(self._backend, CudaBackend) else "xla"

    @property
    def transport(self) -> str:
        """What carries the rows, in words for a log."""
        if self._connection:
            return self._connection.transport
        return "XLA collectives" if self.backend == "xla" else "nothing: the mesh is compile-only"

    @property
    def num_ranks(self) -> int:
        return self._config.num_ranks

    @property
    def num_local_experts(self) -> int:
        return self._config.num_local_experts

    @property
    def buffer_bytes(self) -> int:
        """Memory that the group holds on each device, outside XLA's pool."""
        own = self._connection.shape.window_bytes if self._connection and not self._closed else 0
        return own + sum(group.buffer_bytes for group in self._inner)

    def counters(self) -> list[Counters]:
        """Waits for the group's calls, and returns the totals of this process's ranks."""
        if self._closed or not (self._connection and self._config.counters):
            raise ValueError(
                "Only the kernels of an open group made with `counters=True` keep counters, but "
                f"this group is {'closed' if self._closed else 'open'}, has `counters="
                f"{self._config.counters}` and runs on {self.transport}."
            )
        own = self._connection.counters()
        return list(map(Counters.plus, own, self._narrow.counters())) if self._narrow else own

    def lost_ranks(self) -> list[int]:
        """The ranks that this process has left out, in order, as of its calls that have ended.

        If the others have left this process out, its own rank is among them.
        """
        survival = self._connection and self._connection.survival
        return survival.lookout.lost_ranks() if survival else []

    def readmit(self) -> None:
        """Takes back the ranks that were only late. Every living process calls it, between calls.

        It waits up to `timeout` for the ranks that do not come, and leaves those out. In a process
        that is left out, it raises a `TimeoutError` if the others do not come.
        """
        if self._closed or self._config.on_lost_rank != "continue":
            raise ValueError(
                'Only an open group made with `on_lost_rank="continue"` can readmit ranks, but '
                f"this group is {'closed' if self._closed else 'open'} and has "
                f'`on_lost_rank="{self._config.on_lost_rank}"`.'
            )
        if self._connection and self._connection.survival:
            self._connection.survival.readmit()

    def close(self) -> None:
        """Waits for the group's calls and frees its buffers. Every living process must call it."""
        was_open, self._closed = not self._closed, True
        with self._on_close:
            if was_open:
                self._close_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if error_type and self._connection and jax.process_count() > 1 and not self._closed:
            # The error may be this process's alone, and waiting for the others would hide it.
            self._closed = True
            self._connection.abandon()
            for group in self._inner:
                group.__exit__(error_type)
        self.close()

    def __repr__(self) -> str:
        config = self._config
        return (
            f"Group(axis_name={config.axis_name}, num_ranks={self.num_ranks}, "
            f"num_experts={config.num_experts}, top_k={config.top_k}, hidden={config.hidden}, "
            f"max_tokens={config.max_tokens}, backend={self.backend!r})"
        )


def config_of(group: Group, caller: str) -> Config:
    if not isinstance(group, Group):
        raise TypeError(
            f"`{caller}` needs a jax_ep.Group as `group`, but got a {type(group).__name__}."
        )
    return group._config


def backend_for_call(group: Group, caller: str) -> Backend:
    """The group's back end, if `caller` is being traced where it can use the group."""
    config, mesh = config_of(group, caller), jax.sharding.get_abstract_mesh()
    if group._closed:
        raise ValueError(f"`{caller}` got a group that is closed. Keep it open, or make a new one.")
    if not set(config.axis_name) <= set(mesh.manual_axes):
        raise ValueError(
            f"`{caller}` must run inside a `jax.shard_map` over the group's axes "
            f"{config.axis_name}, but the manual axes here are {tuple(mesh.manual_axes)}."
        )
    if dict(mesh.shape) != dict(config.mesh.shape):
        raise ValueError(
            f"`{caller}` runs on a mesh of shape {dict(mesh.shape)}, but the group was made for "
            f"{dict(config.mesh.shape)}. Give `jax.shard_map` the group's mesh."
        )
    return group._backend


def check_no_rank_is_lost(group: Group) -> None:
    if lost := group.lost_ranks():
        raise RuntimeError(
            f"Moving experts needs every rank, but the group has lost ranks {lost}. Call "
            "`group.readmit()` if they live, or `load` the weights from their checkpoint."
        )


def _check_agreement(descriptions: dict[int, dict[str, str]]) -> None:
    (first, ours), *others = descriptions.items()
    for process, theirs in others:
        if differences := [
            f"`{name}` is {ours[name]} in process {first} but {theirs[name]} in process {process}"
            for name in ours
            if ours[name] != theirs[name]
        ]:
            raise ValueError(
                f"The processes disagree on a group: {'; '.join(differences)}. "
                "Every process must pass the same arguments."
            )


def _connect(config: Config, rendezvous: Rendezvous) -> tuple[Backend, Connection | None]:
    if config.backend == "cuda" or config.can_lose_ranks:
        return _connect_kernels(config, rendezvous)
    if config.backend == "auto" and config.mesh.devices.flat[0].platform == "gpu":
        try:
            return _connect_kernels(config, rendezvous)
        except (ValueError, RuntimeError) as reason:
            warnings.warn(
                f"jax_ep is using the slower xla back end on GPUs. {reason}", stacklevel=3
            )
    return XlaBackend(config), None


def _connect_kernels(config: Config, rendezvous: Rendezvous) -> tuple[Backend, Connection | None]:
    if is_compile_only(config.mesh):
        return CudaBackend(config, _NO_GROUP, compile_only_shape(config)), None
    connection = Connection(config, rendezvous)
    return CudaBackend(config, connection.id, connection.shape, connection.gated), connection
