"""Times `apply_experts` against `plan`, `dispatch` and `combine`, when one round is enough.

export CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=100
export XLA_FLAGS=--xla_gpu_enable_command_buffer=-CONDITIONAL,-WHILE
jax-ep launch -n 8 --share-gpu tests/gpu/time_rounds.py

The first gives each rank SMs of its own, and CUDA refuses such kernels in a graph's conditional
nodes. The experts do nothing, so that they hide no overhead. Two cases between the plain calls and
`apply_experts` show where that overhead lies.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ep
from jax_ep._dropless import rounds
from jax_ep._job.rendezvous import Rendezvous
from jax_ep._tools.bench import gpus
from jax_ep._tools.bench.routing import Routing
from jax_ep._tools.bench.timing import Timer
from jax_ep._tools.bench.workload import AXIS, Case, Workload


def plain_calls(group, capacity, x, weights, ids):
    plan = jax_ep.plan(ids, group, capacity=capacity)
    return jax_ep.combine(jax_ep.dispatch(x, plan), plan, weights)


def with_agreement(group, capacity, x, weights, ids):
    plan = jax_ep.plan(ids, group, capacity=capacity)
    most = rounds._most_on_any_rank(plan.rows_needed // capacity, group)
    return jax_ep.combine(jax_ep.dispatch(x, plan), plan, weights * most)


def with_branch(group, capacity, x, weights, ids):
    (plan,) = rounds._schedule([ids], [jax_ep.plan(ids, group, capacity=capacity)]).first
    return jax_ep.combine(jax_ep.dispatch(x, plan), plan, weights)


def in_rounds(group, capacity, x, weights, ids):
    return jax_ep.apply_experts(
        lambda _, rows, __: rows, None, x, ids, weights, group, capacity=capacity
    )


def with_gradients(layer, x, weights, ids):
    y, pull_back = jax.vjp(lambda *inputs: layer(*inputs, ids), x, weights)
    return pull_back(y)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"tokens": 4096, "hidden": 7168, "experts": 256, "top-k": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--backward", action="store_true", help="time the gradients too")
    sizes = vars(parser.parse_args())
    backward = sizes.pop("backward")

    jax_ep.initialize()
    gpus.share(Rendezvous(120))
    case = Case(**sizes, routing=Routing.UNIFORM, backend="auto", num_sms=None, zero_tail=True)
    work = Workload(case, jax.sharding.Mesh(np.array(jax.devices()), (AXIS,)))
    timer = Timer(work, Rendezvous(120))
    inputs = (
        work.random((case.tokens, case.hidden)),
        work.random((case.tokens, case.top_k), jnp.float32),
        work.expert_ids,
    )
    options = {"num_experts": case.experts, "top_k": case.top_k, "hidden": case.hidden}
    with jax_ep.Group(work.mesh, AXIS, max_tokens=case.tokens, **options) as group:
        microseconds = {}
        for function in (plain_calls, with_agreement, with_branch, in_rounds):
            layer = functools.partial(function, group, work.capacity)
            if backward:
                layer = functools.partial(with_gradients, layer)
            microseconds[function] = 1e6 * max(timer(layer, *inputs))
    if jax.process_index() == 0:
        print(f"{group}, capacity {work.capacity}")
        for function, each in microseconds.items():
            print(
                f"{function.__name__}: {each:.0f} us, {each / microseconds[plain_calls] - 1:+.1%}"
            )


if __name__ == "__main__":
    main()
