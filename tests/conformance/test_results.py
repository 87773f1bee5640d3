"""What the calls return."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import Setup
from hypothesis import strategies as st

import jax_ep
from jax_ep._tools.bench.routing import recorded


@pytest.mark.ranks(1, 2, 3, 6, 8)
@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 400},
        {"capacity": 45, "dtype": jnp.float16},
        {"capacity": 100, "alignment": 8, "zero_tail": False, "dtype": jnp.float32},
        {"capacity": 22, "alignment": 4, "layout": "batched"},
    ],
    ids=["roomy", "tight", "aligned", "batched"],
)
def test_calls_match_the_oracle(ranks, copy_path, options):
    group = ranks.group(num_experts=4 * ranks.size, top_k=3, hidden=136, max_tokens=40)
    routings = [ranks.expert_ids(37, 3, experts=4 * ranks.size) for _ in range(4)]
    ranks.check_round_trip(group, routings, hidden=136, **options)


def test_random_cases_match_the_oracle(ranks):
    # Seeded and not shrunk, so that all processes of a job see the same cases.
    @hypothesis.seed(f"{ranks.size} {ranks.setup}")
    @hypothesis.settings(
        max_examples=3 if ranks.setup.ranks_per_node else 5,
        deadline=None,
        database=None,
        phases=["generate"],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.randoms(use_true_random=True))
    def check(random):
        experts = ranks.size * random.choice([1, 2, 5, 40])
        tokens, top_k = random.randint(1, 200), random.randint(1, 9)
        hidden, alignment = random.choice([1, 3, 64, 100, 520]), random.choice([1, 1, 3, 16])
        group = ranks.group(
            num_experts=experts,
            top_k=top_k,
            hidden=hidden,
            max_tokens=tokens,
            num_sms=random.randint(1, 16),
        )
        layout = random.choice(["ragged", "batched"])
        mean = tokens * top_k // (group.num_local_experts if layout == "batched" else 1)
        with group:
            ranks.check_round_trip(
                group,
                [ranks.expert_ids(tokens, top_k, experts=experts) for _ in range(3)],
                hidden,
                capacity=alignment + random.randint(0, 2 * mean),
                dtype=random.choice([jnp.bfloat16, jnp.float16, jnp.float32]),
                alignment=alignment,
                layout=layout,
            )

    check()


@pytest.mark.ranks(8)
def test_recorded_routing_matches_the_oracle(ranks, copy_path):
    group = ranks.group(num_experts=32, top_k=8, hidden=64, max_tokens=256)
    layers = recorded()[0].reshape(8, 8, 256, 8)
    ranks.check_round_trip(group, layers, hidden=64, capacity=2560)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("hidden", [7168, 20001])
def test_rows_wider_than_the_group_expects_go_round_the_rings(ranks, copy_path, hidden):
    group = ranks.group(num_experts=6, top_k=2, hidden=8, max_tokens=60, num_sms=1)
    ranks.check_round_trip(group, [ranks.expert_ids(60, 2, experts=6)], hidden, capacity=200)


@pytest.mark.parametrize("layout", ["ragged", "batched"])
@pytest.mark.one_node
def test_default_capacity_holds_the_worst_routing(ranks, layout):
    group = ranks.group(num_experts=3 * ranks.size, top_k=2, hidden=8, max_tokens=5)
    ids = np.zeros((ranks.size, 5, 2), np.int32)
    ids[0, 0] = 1, 2  # Two more experts of rank 0, each with the most padding.

    def dropped(ids):
        return jax_ep.plan(ids, group, alignment=4, layout=layout).num_dropped

    ranks.assert_equal(ranks.run(dropped, ids), np.zeros(ranks.size, np.int32))


def test_dispatch_moves_a_pytree_bit_for_bit(ranks, copy_path):
    group = ranks.group(num_experts=2 * ranks.size, top_k=2, hidden=128, max_tokens=9)
    ids = ranks.expert_ids(9, 2, experts=2 * ranks.size)
    # Random bits hold NaNs of every payload, and both zeros.
    leaves = {
        "bfloat16": (np.uint16, (2, 640)),
        "float32": (np.uint32, ()),
        "float16": (np.uint16, (7,)),
        "float8_e4m3fn": (np.uint8, (256,)),
        "float8_e8m0fnu": (np.uint8, (9,)),
        "int8": (np.uint8, (3,)),
    }
    bits = {
        name: ranks.random.integers(0, 2**32, (ranks.size, 9, *shape)).astype(dtype)
        for name, (dtype, shape) in leaves.items()
    }

    def send(ids, bits):
        plan = jax_ep.plan(ids, group, capacity=30)
        rows = jax_ep.dispatch({name: x.view(name) for name, x in bits.items()}, plan)
        assert all(rows[name].dtype == name for name in bits)
        return {name: rows[name].view(x.dtype) for name, x in bits.items()}

    truth = oracle.Routing(ids, 2 * ranks.size, 30)
    ranks.assert_equal(ranks.run(send, ids, bits), jax.tree.map(truth.dispatch, bits))


@pytest.mark.ranks(2)
@pytest.mark.one_node
def test_dispatch_moves_nibbles_flags_complex_numbers_and_keys(ranks):
    group = ranks.group(num_experts=4, top_k=2, hidden=8, max_tokens=5)
    ids, x = ranks.expert_ids(5, 2, experts=4), ranks.small_integers(5, 3, dtype=np.int32)
    words = ranks.random.integers(0, 2**32, (2, 5, 2)).astype(np.uint32)

    def send(ids, x, words):
        kinds = [x.astype(dtype) for dtype in (jnp.int4, jnp.float4_e2m1fn, jnp.complex64)]
        tree = (kinds, x > 0, jax.random.wrap_key_data(words))
        kinds, flags, keys = jax_ep.dispatch(tree, jax_ep.plan(ids, group, capacity=20))
        return [rows.real.astype(jnp.int32) for rows in kinds], flags, jax.random.key_data(keys)

    dispatch = oracle.Routing(ids, 4, 20).dispatch
    expected = [dispatch(x)] * 3, dispatch(x > 0), dispatch(words)
    ranks.assert_equal(ranks.run(send, ids, x, words), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("dtype", "odd_ones"),
    [
        (np.int8, [-128, -1, 127]),
        (np.uint8, [255, 4, 128]),
        (np.uint32, [2**32 - 1, 2**31, 4]),
        (np.int64, [2**32, 2**32 - 1, -(2**32) + 1]),
        (np.uint64, [2**64 - 1, 2**32 + 1, 2**63]),
    ],
)
@pytest.mark.one_node
def test_ids_of_any_integer_type_keep_their_meaning(ranks, dtype, odd_ones):
    group = ranks.group(num_experts=4, top_k=3, hidden=8, max_tokens=2)
    ids = np.array([[odd_ones, [0, 3, 1]]] * 2, dtype)
    with jax.enable_x64():
        ranks.check_round_trip(group, [ids], hidden=8, capacity=12)


def test_a_token_gets_the_same_bits_on_every_rank_and_in_every_place(ranks):
    """Both modes and both back ends answer to one definition, so they agree with each other."""
    tokens, top_k, experts = 24, 70, 2 * ranks.size
    group = ranks.group(num_experts=experts, top_k=top_k, hidden=1100, max_tokens=tokens)
    # The kernels fuse each product with its sum and XLA need not, so the products are exact.
    ids = ranks.random.integers(-1, experts, (tokens, top_k), np.int32)
    # About seven choices for each token, spread over more positions than a warp has lanes.
    ids[ranks.random.random(ids.shape) < 0.9] = -1
    weights = ranks.random.normal(size=ids.shape) * 2.0 ** ranks.random.integers(-9, 9, ids.shape)
    weights = weights.astype(jnp.bfloat16).astype(np.float32)
    x = ranks.random.normal(size=(tokens, 1100)).astype(jnp.bfloat16)
    # Narrow rows and wide ones take different paths. Only float32 shows the order of every sum.
    xs = [x, x[:, :40].astype(np.float16), x[:, :40].astype(np.float32), x.astype(np.float32)]
    order = np.stack([ranks.random.permutation(tokens) for _ in range(ranks.size)])

    def there_and_back(xs, ids, weights):
        plan = jax_ep.plan(ids, group)
        return [jax_ep.combine(rows, plan, weights) for rows in jax_ep.dispatch(xs, plan)]

    holders, node_size = ids // 2, ranks.setup.ranks_per_node or ranks.size
    expected = [oracle.sum_in_order(x, weights, holders, node_size)[order] for x in xs]
    actual = ranks.run(there_and_back, [x[order] for x in xs], ids[order], weights[order])
    ranks.assert_equal(actual, expected)


@pytest.mark.kernels
@pytest.mark.ranks(8, setups=[Setup("latency"), Setup("latency", 2, hostile=True)])
def test_the_modes_agree_to_the_bit_whatever_the_batch(ranks):
    options = {"num_experts": 32, "top_k": 8, "hidden": 256, "max_tokens": 16}
    groups = [ranks.group(**options, mode=mode) for mode in ("latency", "throughput")]
    ids = ranks.expert_ids(16, 8, experts=32)
    weights = ranks.random.normal(size=ids.shape).astype(np.float32)
    x = ranks.random.normal(size=(8, 16, 256)).astype(np.float32)

    def bits(group, x, ids, weights):
        plan = jax_ep.plan(ids, group)
        # Most of the sums in float16 round to a zero of either sign.
        rows = jax_ep.dispatch([x, x.astype(jnp.bfloat16), (x * 1e-7).astype(jnp.float16)], plan)
        return [jax_ep.combine(each, plan, weights)[:3].view(jnp.uint8) for each in rows]

    decoded, trained = ranks.run(
        lambda *xs: (bits(groups[0], *(x[:3] for x in xs)), bits(groups[1], *xs)), x, ids, weights
    )
    ranks.assert_equal(decoded, trained)


@pytest.mark.ranks(2)
def test_a_plan_outlives_the_program_that_made_it(ranks):
    group = ranks.group(num_experts=4, top_k=2, hidden=8, max_tokens=6)
    first, second = (ranks.expert_ids(6, 2, experts=4) for _ in range(2))
    make = ranks.compile(lambda ids: jax_ep.plan(ids, group, capacity=24))
    plan, _ = make(first), make(second)
    x = ranks.small_integers(6, 8)
    ranks.assert_equal(
        ranks.run(jax_ep.dispatch, x, plan), oracle.Routing(first, 4, 24).dispatch(x)
    )
    ranks.assert_equal(make(first), plan)


@pytest.mark.kernels
@pytest.mark.ranks(2, setups=[Setup()])
def test_the_xla_back_end_runs_on_gpus_too(ranks):
    group = ranks.group(num_experts=4, top_k=2, hidden=8, max_tokens=6, backend="xla")
    ranks.check_round_trip(group, [ranks.expert_ids(6, 2, experts=4)], hidden=8, capacity=9)
