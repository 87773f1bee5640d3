"""What the ranks of a test's job do. Usage: scripts.py FUNCTION [ARGUMENT]..."""

import functools
import os
import signal
import socket
import sys
import time

import jax
import memory
import numpy as np
from harness import Ranks, layer, on_gpu
from oracle import DenseLayer

import jax_ep
from jax_ep._job.rendezvous import Rendezvous

SMALL = {"num_experts": 4, "top_k": 2, "hidden": 8, "max_tokens": 8}


def disagree(ranks, field, *values):
    try:
        ranks.group(**SMALL | {field: int(values[jax.process_index()])})
    except ValueError as error:
        print(f"raised: {error}")
    _check_layer(ranks, ranks.group(**SMALL))


def get_groups_while_tracing(ranks):
    def traced(x, ids, weights, scales):
        options = SMALL | {"max_tokens": len(x), "backend": "cuda" if on_gpu() else "xla"}
        return layer(jax_ep.get_group("ep", **options), x, ids, weights, scales)

    sizes = ranks.group(**SMALL)
    with jax.set_mesh(ranks.mesh):
        for tokens in (8, 3, 20):
            inputs = ranks.layer_inputs(sizes, tokens, 2, 8)
            ranks.assert_equal(ranks.run(traced, *inputs), DenseLayer(*inputs).y)
            if jax.process_index() == 1:  # A group that exists takes no meeting.
                jax.eval_shape(ranks.mapped(traced), *inputs)
        try:
            jax_ep.get_group("ep", **SMALL | {"max_tokens": 64 << jax.process_index()})
        except ValueError as error:
            print(f"raised: {error}")


def train_and_serve_a_layer(ranks):
    """Against one that runs on the xla back end, lends nothing and has no other axis."""
    x = np.random.default_rng(0).standard_normal((512, 32), np.float32)

    def layer_of(shape, backend, slots, spare_slots, **options):
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("fsdp", "ep", "tensor"))
        sizes = {"num_experts": slots, "top_k": 2, "hidden": 32, "max_tokens": 256}
        group = jax_ep.Group(mesh, "ep", backend=backend, spare_slots=spare_slots, **sizes)
        return jax_ep.moe.Layer(
            ranks.enter_context(group), 16, num_experts=6, use_bias=True, **options
        )

    def loss(layer, params, state):
        return (layer(params, state, x)[0] - x).var()

    def train(layer):
        @jax.jit
        def step(params, state):
            value, grads = jax.value_and_grad(loss, 1)(layer, params, state)
            return jax.tree.map(lambda p, g: p - 2 * g, params, grads), value

        (params, state), losses = layer.load(layer.export(*layer.init(jax.random.key(0)))), []
        for _ in range(4):
            weights, (params, value) = layer.export(params, state), step(params, state)
            losses.append(float(value))
        return losses, weights

    side = 2 if ranks.size == 8 else 1
    shape, backend = (side, 2, side), "cuda" if on_gpu() else "xla"
    sharded = {"fsdp_axis": "fsdp", "tensor_axis": "tensor", "capacity_factor": 1.05}
    with jax.default_matmul_precision("highest"):
        # The first rank has four of the six experts, so it lends.
        found, weights = train(layer_of(shape, backend, 8, 1, **sharded))
        wanted, _ = train(layer_of((1, -1, 1), "xla", 8, 1, capacity_factor=8))
        np.testing.assert_allclose(found, wanted, rtol=1e-4)
        assert found[-1] < 0.9 * found[0]

        server = layer_of(shape, backend, 8, 0, **sharded)
        params, state = server.load(weights)
        loads, previous = np.arange(6) ** 3, server.placement(state)
        new = jax_ep.balance.place(loads, num_ranks=2, slots_per_rank=4, previous=previous)
        served = jax.jit(loss, static_argnums=0)(server, *server.rebalance(params, state, new)[:2])
        np.testing.assert_allclose(float(served), found[-1], rtol=1e-4)
    print("followed")


def use_the_cache(ranks, folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    _check_layer(ranks, ranks.group(**SMALL))
    print(f"hits: {events.count('/jax/compilation_cache/cache_hits')}")


def run_a_layer(ranks):
    _check_layer(
        ranks, ranks.group(**SMALL | {"hidden": 4096, "max_tokens": 300, "num_sms": 16}), 300, 4096
    )


def train(ranks):
    """Learns the experts' scales from the results of the dense layer."""
    group = ranks.group(**SMALL | {"num_experts": 2 * ranks.size, "max_tokens": 32})
    x, _, weights, scales = ranks.layer_inputs(group, 32, 2, 8)
    ids = ranks.random.integers(2 * ranks.size, size=weights.shape, dtype=np.int32)
    batch = ranks.put((x, ids, weights, DenseLayer(x, ids, weights, scales).y))

    def loss(guess, x, ids, weights, target):
        return jax.lax.pmean(((layer(group, x, ids, weights, guess) - target) ** 2).mean(), "ep")

    @jax.jit
    @ranks.mapped
    def step(guess, *batch):
        value, gradient = jax.value_and_grad(loss)(guess, *batch)
        return guess - 0.03 * ranks.size * gradient, value

    guess, losses = ranks.put(np.zeros_like(scales)), []
    for _ in range(30):
        guess, value = step(guess, *batch)
        losses.append(value.addressable_data(0).item())
    ranks.assert_equal(guess.round(2), scales)
    who = f"{socket.gethostname()}, one of {jax.process_count()},"
    print(f"{who} trained: loss {losses[0]:.3g} to {losses[-1]:.3g}")


def arrive_late(ranks, timeout):
    group = ranks.group(timeout=float(timeout), **SMALL)
    inputs = ranks.layer_inputs(group, 8, 2, 8)
    program = ranks.compile(functools.partial(layer, group))
    program.lower(*inputs).compile()
    ranks.meet("start")
    time.sleep(5 * (jax.process_index() == 1))
    ranks.assert_equal(program(*inputs), DenseLayer(*inputs).y)
    print("exact")


def swap_two_calls(ranks):
    group = ranks.group(**SMALL)
    program = ranks.compile(lambda ids: jax_ep.plan(ids, group).counts)
    ids = [np.zeros((2, tokens, 2), np.int32) for tokens in (3, 8)]
    for each in ids:
        program(each)
    for each in ids[:: 1 if jax.process_index() else -1]:
        program(each)


def miss_a_meeting(ranks):
    ranks.meet("start")
    time.sleep(2 * jax.process_index())
    try:
        Rendezvous(0.5).gather("be on time")
    except TimeoutError as error:
        print(f"raised: {error}")
    for number in range(3):
        assert ranks.meet("meet", number) == {0: number, 1: number}


def work_on_alone(ranks):
    ranks.group(timeout=2, **SMALL).close()
    time.sleep(5 * (jax.process_index() == 0))
    print("saved")


def stop_after_closing_another_group(ranks):
    ranks.group(timeout=2, **SMALL)
    ranks.group(timeout=60, **SMALL).close()
    if jax.process_index() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(120)


def make_and_close_groups(ranks, count):
    options = {"num_experts": 256, "top_k": 8, "hidden": 7168, "max_tokens": 256}
    # Only processes can be nodes.
    node_sizes = [None, 1] if jax.process_count() > 1 else [None]
    _check_layer(ranks, ranks.group(**SMALL))
    samples = []
    for number in range(int(count)):
        nodes = node_sizes[number % len(node_sizes)]
        with jax_ep.Group(ranks.mesh, "ep", ranks_per_node=nodes, **options) as group:
            assert (group.buffer_bytes > 2**20) == on_gpu()
        if number % 10 == 9:
            samples.append(memory.sample(ranks))
    memory.assert_flat(samples, host_slack=4 * 2**20, device_slack=4 * 2**20)
    _check_layer(ranks, ranks.group(**SMALL))


def run_out_of_memory(ranks):
    earlier = ranks.group(**SMALL)
    _check_layer(ranks, earlier)
    try:
        ranks.group(
            **SMALL | {"hidden": 8192, "max_tokens": 2**21 - 1, "mode": "latency"}, overlap=True
        )
    except RuntimeError as error:
        print(f"raised: {error}")
    _check_layer(ranks, earlier)
    _check_layer(ranks, ranks.group(**SMALL))


def _check_layer(ranks, group, tokens=8, hidden=8):
    inputs = ranks.layer_inputs(group, tokens, 2, hidden)
    ranks.assert_equal(ranks.run(functools.partial(layer, group), *inputs), DenseLayer(*inputs).y)
    print("exact")


if __name__ == "__main__":
    jax_ep.initialize()
    with Ranks(jax.device_count()) as all_ranks:
        globals()[sys.argv[1]](all_ranks, *sys.argv[2:])
