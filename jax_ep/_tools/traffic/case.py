"""The model and the cluster, and the group that they would make."""

import dataclasses

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jax_ep._core.config import DEFAULT_TIMEOUT, Config, make_config
from jax_ep._runtime import extension, grids, tuning
from jax_ep._runtime.connection import make_shape

DTYPE = jnp.dtype(jnp.bfloat16)
_SHARED_BYTES = 227 * 1024  # Hopper's and Blackwell's. It sets a limit, but no buffer's size.


@dataclasses.dataclass(frozen=True)
class Case:
    """The group is made for exactly this row and this many tokens."""

    ranks: int
    ranks_per_node: int
    tokens: int
    hidden: int
    experts: int
    top_k: int
    fp8: bool = False  # Dispatch with `dispatch_fp8`.
    num_sms: int = grids.NARROW_SMS
    width: int = 2048  # Of an expert.
    spare_slots: int = 0

    @property
    def nodes(self) -> int:
        return self.ranks // self.ranks_per_node

    @property
    def channel_tokens(self) -> list[int]:
        """The tokens of each channel that has any."""
        each = -(-self.tokens // self.num_sms)
        return [min(each, self.tokens - first) for first in range(0, self.tokens, each)]

    def config(self, mode: str = "auto") -> Config:
        """Raises what `Group` would raise."""
        return make_config(
            AbstractMesh((self.ranks,), ("ep",)),  # type: ignore[arg-type]
            "ep",
            num_experts=self.experts,
            top_k=self.top_k,
            hidden=self.hidden,
            max_tokens=self.tokens,
            backend="cuda",
            mode=mode,
            ranks_per_node=self.ranks_per_node,
            dtype=DTYPE,
            num_sms=self.num_sms,
            timeout=DEFAULT_TIMEOUT,
            spare_slots=self.spare_slots,
        )

    def buffers(self, mode: str) -> tuning.Buffers:
        return tuning.current().buffers(self.config(mode), nodes=self.nodes, channels=self.num_sms)

    def buffer_bytes(self, mode: str) -> int:
        """A group's own buffers, without its inner groups'. Only the CUDA module knows them."""
        if not extension.is_built():
            raise RuntimeError("This one figure needs the CUDA build of jax_ep, though no GPU.")
        gpus = grids.Gpus(self.num_sms, _SHARED_BYTES)
        return make_shape(self.config(mode), self.ranks_per_node, gpus).window_bytes
