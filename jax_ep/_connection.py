"""Opens and closes the native side of a group. All processes take part."""

from typing import Any

import jax
import numpy as np

from jax_ep import _native, _topology, _tuning, _watchdog
from jax_ep._config import Config
from jax_ep._jax_compat import cuda_ordinal
from jax_ep._rendezvous import Rendezvous
from jax_ep._windows import HeapWindows, PeerWindows, Windows

_OLDEST_GPU = 8  # Compute capability.


class Connection:
    """Raises in every process, with a ValueError or RuntimeError, if the kernels cannot serve."""

    _last_id = 0

    def __init__(self, config: Config, rendezvous: Rendezvous) -> None:
        self._config = config
        self._rendezvous = rendezvous
        self._members = _topology.local_members(config.mesh, config.axis_name)
        self._tuning = _tuning.current()

        offers = list(rendezvous.attempt("look at their GPUs", self._offer).values())
        # Ids depend only on the order in which groups are made, so compiled programs can be cached.
        self.id = Connection._last_id = 1 + max(offer["last_id"] for offer in offers)
        shape = self._shape([gpu for offer in offers for gpu in offer["gpus"]])
        self.num_channels: int = shape.num_channels
        self.window_bytes: int = shape.window_bytes

        shared = any(
            map(_topology.spans_processes, _topology.copies(config.mesh, config.axis_name))
        )
        self._windows: Windows = HeapWindows(rendezvous) if shared else PeerWindows(rendezvous)
        try:
            self._windows.allocate(self._members, self.window_bytes)
            rendezvous.attempt("open their windows", lambda: self._open(shape))
        except (ValueError, RuntimeError):
            self.abandon()
            self._windows.free()
            raise
        _watchdog.start()

    def close(self) -> None:
        self.abandon()
        self._rendezvous.gather("close a group")
        self._windows.free()

    def abandon(self) -> None:
        """Ends this process's use of the group. It keeps the windows, which peers may yet touch."""
        for member in self._members:
            # A device runs programs in order, so this one follows those that JAX has yet to start.
            jax.block_until_ready(-jax.device_put(np.int32(0), member.device))
        for member in self._members:
            _native.load().close_endpoint(self.id, cuda_ordinal(member.device))
        _watchdog.exit_on_fault()

    def _offer(self) -> dict[str, Any]:
        _check_features(self._config)
        for member in self._members:
            if cuda_ordinal(member.device) is None:
                raise RuntimeError(
                    f"The kernels need NVIDIA GPUs, but the mesh holds {member.device!r}. "
                    'Use backend="xla" or "auto".'
                )
        native = _native.load()
        gpus = [native.describe_device(cuda_ordinal(member.device)) for member in self._members]
        for member, gpu in zip(self._members, gpus, strict=True):
            if gpu.major < _OLDEST_GPU:
                raise RuntimeError(
                    f"The kernels need compute capability {_OLDEST_GPU}.0 or later, but the mesh "
                    f'holds a {member.device.device_kind}. Use backend="xla".'
                )
        return {
            "last_id": Connection._last_id,
            "gpus": [{"sms": gpu.num_sms, "shared_bytes": gpu.shared_bytes} for gpu in gpus],
        }

    def _shape(self, gpus: list[dict[str, int]]) -> Any:
        config = self._config
        rings = self._tuning.ring_bytes(config.hidden * config.dtype.itemsize)
        shape = _native.load().Shape(
            num_ranks=config.num_ranks,
            num_experts=config.num_experts,
            top_k=config.top_k,
            max_tokens=config.max_tokens,
            # A block fills an SM, so any beyond the GPU's number would only wait their turn.
            num_channels=min(config.num_sms or _tuning.DEFAULT_NUM_SMS, *(g["sms"] for g in gpus)),
            shared_bytes=min(gpu["shared_bytes"] for gpu in gpus),
            dispatch_ring_bytes=rings[0],
            combine_ring_bytes=rings[1],
        )
        shape.check_limits()
        return shape

    def _open(self, shape: Any) -> None:
        for member in self._members:
            _native.load().open_endpoint(
                group=self.id,
                device=cuda_ordinal(member.device),
                rank=member.rank,
                shape=shape,
                windows=self._windows.addresses(member),
                timeout=self._config.timeout,
                bulk_copies=self._tuning.bulk_copies,
                calls_made=self._tuning.calls_made,
            )


def _check_features(config: Config) -> None:
    if config.mode == "latency":
        raise ValueError(
            'The kernels have no latency mode. Use mode="auto", which gives the same results.'
        )
    if config.ranks_per_node not in (None, config.num_ranks):
        raise ValueError(
            f"`ranks_per_node={config.ranks_per_node}` puts the {config.num_ranks} ranks on "
            "several nodes, but the kernels have no network path. Leave it out."
        )
