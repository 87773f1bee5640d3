"""What the overlap examples share: a small model's parts, its inputs, and a command line."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ep

LOCAL_EXPERTS, TOP_K = 2, 2
Mode = Literal["throughput", "latency"]

# What XLA needs to know of a GPU to compile for it. `--xla_dump_to` writes that of a real one.
H100 = """
platform_name: "CUDA"
dnn_version_info { major: 9 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"  runtime_version: "13.0.0"
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


class Size(NamedTuple):
    tokens: int  # In one call on one rank.
    hidden: int
    dense_width: int
    expert_width: int
    layers: int = 2


class Mlp(NamedTuple):
    up: Any
    down: Any


class Layer(NamedTuple):
    """One rank's parameters. For brevity each rank has dense ones of its own."""

    router: Any
    before: Mlp  # In place of attention.
    shared: Mlp
    experts: Mlp


def mlp(name: str, params: Mlp, x: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """Also for experts, whose rows and parameters have a leading axis. `weights` scale the rows."""
    with jax.named_scope(name):
        inner = jax.nn.relu(x @ params.up)
        if weights is not None:
            inner *= weights[..., None].astype(x.dtype)
        return inner @ params.down


def route(group: jax_ep.Group, layer: Layer, x: jax.Array) -> tuple[jax_ep.Plan, jax.Array]:
    with jax.named_scope("router"):
        scores, ids = lax.top_k((x @ layer.router).astype(jnp.float32), TOP_K)
    capacity = len(x) * TOP_K // LOCAL_EXPERTS * 5 // 4
    return jax_ep.plan(ids, group, capacity=capacity, layout="batched"), jax.nn.softmax(scores)


def make_group(mesh: Mesh, size: Size, mode: Mode, **options: Any) -> jax_ep.Group:
    options |= {"num_experts": LOCAL_EXPERTS * mesh.size, "top_k": TOP_K, "mode": mode}
    options = {"overlap": True} | options
    return jax_ep.Group(mesh, "ep", hidden=size.hidden, max_tokens=size.tokens, **options)


class Example(NamedTuple):
    """A function of a group and of one rank's parameters and tokens."""

    function: Callable[[jax_ep.Group, Layer, jax.Array], Any]
    mode: Mode
    size: Size  # For a GPU.
    is_stack: bool = False  # Its parameters have an axis of layers, and its tokens two batches.

    def program(self, mesh: Mesh, group: jax_ep.Group) -> Any:
        """For `inputs`. Like them, its results have a leading axis of ranks."""

        def on_rank(*inputs: Any) -> Any:
            results = self.function(group, *jax.tree.map(lambda x: x[0], inputs))
            return jax.tree.map(lambda x: x[None], results)

        return jax.jit(jax.shard_map(on_rank, mesh=mesh, in_specs=P("ep"), out_specs=P("ep")))

    def shapes(self, mesh: Mesh, size: Size) -> tuple[Layer, Any]:
        def array(*shape: int) -> Any:
            sharding = NamedSharding(mesh, P("ep"))
            return jax.ShapeDtypeStruct((mesh.size, *shape), jnp.bfloat16, sharding=sharding)

        weight = functools.partial(array, size.layers) if self.is_stack else array
        hidden, wide, narrow = size.hidden, size.dense_width, size.expert_width
        dense = Mlp(weight(hidden, wide), weight(wide, hidden))
        experts = Mlp(weight(LOCAL_EXPERTS, hidden, narrow), weight(LOCAL_EXPERTS, narrow, hidden))
        layer = Layer(weight(hidden, LOCAL_EXPERTS * mesh.size), dense, dense, experts)
        return layer, array(*[2] * self.is_stack, size.tokens, hidden)

    def inputs(self, mesh: Mesh, size: Size) -> tuple[Layer, Any]:
        """Random, and small enough that a stack's values stay finite."""
        shapes, structure = jax.tree.flatten(self.shapes(mesh, size))
        # Repeating a run of prime length is far quicker than drawing gigabytes.
        runs = np.random.default_rng(0).uniform(-1, 1, (mesh.size, len(shapes), 10_007))

        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=P("ep"), out_specs=P("ep"))
        def repeat(runs: jax.Array) -> list[jax.Array]:
            return [
                jnp.resize((run * x.shape[-2] ** -0.5).astype(x.dtype), (1, *x.shape[1:]))
                for run, x in zip(runs[0], shapes, strict=True)
            ]

        sharding = NamedSharding(mesh, P("ep"))
        arrays = repeat(jax.make_array_from_callback(runs.shape, sharding, runs.__getitem__))
        return jax.tree.unflatten(structure, jax.block_until_ready(arrays))

    def compile_for_h100s(self, gpus: int, **options: Any) -> jax.stages.Compiled:
        mesh = h100_mesh(gpus)
        group = make_group(mesh, self.size, self.mode, backend="cuda")
        return self.program(mesh, group).lower(*self.shapes(mesh, self.size)).compile(options)


def h100_mesh(gpus: int) -> Mesh:
    """Hosts of eight GPUs that need not exist. It needs JAX's CUDA plugin, and ptxas on PATH."""
    jax.devices()  # Loads the plugin.
    layout = f"{gpus // 8}x1x8"
    devices = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=layout)
    return Mesh(np.array(devices.devices), ("ep",))


TINY = Size(tokens=16, hidden=32, dense_width=32, expert_width=16)


def main(example: Example, description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--h100s", type=int, help="only compile, for this many H100s")
    parser.add_argument("--mode", choices=["throughput", "latency"], default=example.mode)
    options = parser.parse_args()
    example = example._replace(mode=options.mode)
    if options.h100s is not None:
        if options.h100s < 8 or options.h100s % 8:
            parser.error(f"--h100s is {options.h100s}, but hosts have eight. Use 8, 16, 24, ...")
        jax.config.update("jax_platforms", "cpu")
        print(jax_ep.overlap_report(example.compile_for_h100s(options.h100s)))
        return

    jax_ep.initialize()
    if not jax.distributed.is_initialized():
        jax.config.update("jax_num_cpu_devices", 8)
    mesh = Mesh(np.array(jax.devices()), ("ep",))
    size = TINY if jax.default_backend() == "cpu" else example.size
    with make_group(mesh, size, example.mode) as group:
        inputs = example.inputs(mesh, size)
        compiled = example.program(mesh, group).lower(*inputs).compile()
        result = jax.tree.leaves(jax.block_until_ready(compiled(*inputs)))[0].addressable_data(0)
    if jax.process_index() == 0:
        print(jax_ep.overlap_report(compiled))
        print(f"The first result has the norm {np.linalg.norm(np.float32(result)):.4g} on rank 0.")
