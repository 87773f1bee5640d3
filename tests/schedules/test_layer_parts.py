"""A layer hides its own transfers, on eight H100s as two nodes and as one."""

import collections
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import split_layer as example
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from overlap_examples import parts

import jax_ep
from jax_ep import moe
from jax_ep._backends import scheduling
from jax_ep._backends.targets import CONTROL_CALLS
from jax_ep._ops import api

pytestmark = pytest.mark.schedules
SIZE = example.Size()
QWEN3 = example.Size(tokens=8192, experts=16, hidden=2048, width=768)


def make_group(size=SIZE, **options):
    mesh = parts.h100_mesh(8)
    sizes = {"top_k": size.top_k, "hidden": size.hidden, "max_tokens": size.tokens}
    options = {"backend": "cuda", "ranks_per_node": 4} | sizes | options
    return mesh, jax_ep.Group(mesh, "ep", num_experts=8 * size.experts, **options)


def lower(function, size=SIZE, **options):
    mesh, group = make_group(size, **options)
    drawn = example.on_ranks(mesh, functools.partial(example.draw, size, 8), P())
    by_rank = NamedSharding(mesh, P("ep"))
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_rank),
        drawn.eval_shape(jax.ShapeDtypeStruct((), jnp.int32)),
    )
    return example.on_ranks(mesh, functools.partial(function, group)).lower(inputs)


def in_one_round(group, given, *kernels, **options):
    """With no loop over rounds to compile."""
    return jax_ep.expert_mlp(*given[:3], *kernels, group, capacity=8 * given.ids.size, **options)


def first_round(compiled):
    """For each transfer of rows, its initial and the number of GEMMs under it."""
    return " ".join(
        f"{each.operation[0]}{len(each.gemms)}"
        for each in jax_ep.overlap_report(compiled).transfers
        if each.operation not in CONTROL_CALLS and "while" not in each.scope
    )


def products(compiled):
    entry = compiled.as_text().partition("\nENTRY")[2]
    return collections.Counter(re.findall(r'custom_call_target="jax_ep_gemm_hopper_(\w+)', entry))


FORWARD = "d0 d2 d1 c1 c1 d1 c1 d1 c2 c0"
BACKWARD = "d0 d2 d2 c1 d1 d1 c1 c2 c1 c1"
PRODUCTS = dict.fromkeys(("activate", "multiply", "down_backward", "multiply_transposed"), 5)
PRODUCTS["multiply_outer_parts"] = 2


def test_all_but_the_first_and_last_transfers_have_gemms_under_them():
    split, unsplit = (lower(functools.partial(example.layer, n)).compile() for n in (None, 1))
    assert first_round(split) == f"{FORWARD} {BACKWARD}"
    assert products(split) == PRODUCTS
    entry = split.as_text().partition("\nENTRY")[2]
    assert not re.findall(r"= (?:bf16|f32)\S+ copy\(", entry)
    assert "yields = false" not in entry
    assert "yields = true" not in unsplit.as_text()
    ours, theirs = (each.memory_analysis().temp_size_in_bytes for each in (split, unsplit))
    print(f"{ours >> 20} MiB in parts, and {theirs >> 20} MiB unsplit")
    assert ours <= 1.1 * theirs


@pytest.mark.parametrize(
    ("options", "count", "sms", "wanted"),
    [
        ({"overlap": True}, None, 16, "d0 d2 d1 c1 c1 d1 c2 c0 d0 d2 d2 d1 c1 c2 c1 c1"),
        ({"spare_slots": 2}, 3, 32, "d0 d0 d2 c1 d1 c2 c0 d0 d2 d2 c2 c1 c1"),
    ],
    ids=["by default", "in a wide group that lends"],
)
def test_within_a_node_the_parts_travel_on_few_sms_and_under_gemms(options, count, sms, wanted):
    def step(group, given):
        with mock.patch.object(api, "make_plan", wraps=api.make_plan) as plan:
            results = example.layer(count, group, given)
        assert plan.call_args.args[1]._backend.shape.num_channels == sms
        return results

    compiled = lower(step, QWEN3, ranks_per_node=8, **options).compile()
    assert first_round(compiled) == wanted
    entry = compiled.as_text().partition("\nENTRY")[2]
    # Nothing but a kernel of ours passes over a rank's experts, so lent ones move in place.
    assert not re.findall(r"= \(?bf16\[(?:2|16),\S+ (?:copy|fusion)\(", entry)


def test_under_the_manual_s_remat_policy_it_repeats_no_gemm():
    names = "jax_ep.gate_up", "jax_ep.weights", "jax_ep.plan"
    policy = jax.checkpoint_policies.save_only_these_names(*names)

    def step(group, given):
        @functools.partial(jax.checkpoint, policy=policy)
        def apply(x, weights, gate_up, down):
            return in_one_round(group, given._replace(x=x, weights=weights), gate_up, down)

        y, pull_back = jax.vjp(apply, given.x, given.weights, given.gate_up, given.down)
        return pull_back(y)

    compiled = lower(step).compile()
    assert products(compiled) == PRODUCTS
    assert [first_round(compiled).count(initial) for initial in "dc"] == [15, 10]


def test_the_whole_layer_splits_too_and_its_shared_expert_hides_the_last_combine():
    mesh, group = make_group()
    layer = moe.Layer(group, SIZE.width, shared_width=SIZE.width, param_dtype=jnp.bfloat16)
    arrays = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(layer.init, jax.eval_shape(jax.random.key, 0)),
        layer.shardings(),
    )
    shape, by_rank = (8 * SIZE.tokens, SIZE.hidden), NamedSharding(mesh, P("ep"))
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=by_rank)
    lowered = jax.jit(layer.__call__).lower(*arrays, x)
    *others, last = first_round(lowered.compile({"xla_gpu_enable_triton_gemm": False})).split()
    assert others == FORWARD.split()[:-1]
    assert last in ("c1", "c2")


def count_parts(size=SIZE, dtype=jnp.bfloat16, mlp=(), **options):
    def forward(group, given):
        x, *kernels = (each.astype(dtype) for each in (given.x, given.gate_up, given.down))
        return in_one_round(group, given._replace(x=x), *kernels, **dict(mlp))

    text = lower(forward, size, **options).as_text()
    return len(re.findall(r"custom_call @jax_ep_combine(_both|_send)?\(", text))


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        ({"size": SIZE._replace(experts=16)}, 3),
        ({"size": SIZE._replace(experts=64)}, 1),
        ({"size": SIZE._replace(tokens=512, experts=1)}, 2),
        ({"size": SIZE._replace(tokens=256, experts=1)}, 1),
        ({"mode": "latency"}, 1),
        ({"ranks_per_node": 8, "size": QWEN3}, 1),
        ({"ranks_per_node": 8, "overlap": True, "size": QWEN3}, 4),
        ({"ranks_per_node": 8, "overlap": True, "size": QWEN3._replace(tokens=1024)}, 1),
        ({"ranks_per_node": 8, "overlap": True, "size": SIZE._replace(experts=32)}, 1),
        ({"dtype": jnp.float32}, 1),
        ({"mlp": {"activation": jnp.tanh}}, 5),
        ({"mlp": {"grouped_gemm": jax.lax.ragged_dot}}, 5),
    ],
    ids=lambda case: "-".join(case) if isinstance(case, dict) else None,
)
def test_by_default_it_splits_only_where_that_gains(case, wanted):
    assert count_parts(**case) == wanted


def test_it_does_not_split_on_a_jax_that_would_hide_nothing(monkeypatch):
    monkeypatch.setattr(scheduling, "OVERLAPS_CUSTOM_CALLS", False)
    assert count_parts() == 1
