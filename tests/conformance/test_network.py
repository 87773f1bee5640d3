"""What crosses between nodes."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
from harness import Setup, layer
from oracle import DenseLayer

import jax_ep
from jax_ep._core.constants import MIN_PIPE_SLOTS
from jax_ep._runtime import tuning
from jax_ep._tools.bench import routing
from jax_ep._tools.traffic import demand
from jax_ep._tools.traffic.case import Case
from jax_ep._tools.traffic.schemes import SCHEMES, Flow

pytestmark = pytest.mark.kernels
MODES = ("throughput", "latency")


def check_traffic(ranks, case, ids, capacity):
    """Holds each call's counts against `jax-ep traffic`. Returns them."""
    with tuning.override(simulation=tuning.Simulation()):
        group = ranks.group(
            num_experts=case.experts,
            top_k=case.top_k,
            hidden=case.hidden,
            max_tokens=case.tokens,
            num_sms=case.num_sms,
        )
    x, weights = ranks.small_integers(case.tokens, case.hidden), np.ones(ids.shape, np.float32)
    totals = [0]

    def count():
        peers = group._connection.rigs[0].traffic()
        own = {name: [getattr(peer, name) for peer in peers] for name in Flow._fields}
        sent = ranks.meet("count bytes", own).values()
        totals.append(np.array([[each[name] for each in sent] for name in Flow._fields]))

    def send(dispatch, x, ids):
        plan = jax_ep.plan(ids, group, capacity=capacity)
        return dispatch(x, plan), plan

    dispatched = ranks.run(functools.partial(send, jax_ep.dispatch), x, ids)
    count()
    y = ranks.run(jax_ep.combine, *dispatched, weights)
    count()
    ranks.run(functools.partial(send, jax_ep.dispatch_fp8), x, ids)
    count()

    scheme, wanted = SCHEMES[ranks.setup.mode], demand.count(case, ids)
    model = {
        "plan + dispatch": scheme(case, wanted, "dispatch"),
        "weights + combine": scheme(case, wanted, "combine"),
        "plan + dispatch_fp8": scheme(dataclasses.replace(case, fp8=True), wanted, "dispatch"),
    }
    counted = [after - before for before, after in itertools.pairwise(totals)]
    differences = [
        f"{name} of {call}, [sender, receiver]. Counted:\n{found}\nThe model:\n{modelled}"
        for (call, flows), tables in zip(model.items(), counted, strict=True)
        for name, found, modelled in zip(Flow._fields, tables, flows.network, strict=True)
        if not np.array_equal(found, modelled)
    ]
    if differences:  # An assert would cut the tables short.
        pytest.fail("\n\n".join(differences), pytrace=False)
    ranks.assert_equal(y, ((ids >= 0).sum(-1, keepdims=True) * x.astype(float)).astype(x.dtype))
    return [Flow(*tables) for tables in counted]


@pytest.mark.ranks(8, setups=[Setup(mode, size) for mode in MODES for size in (4, 2, 1)])
def test_a_row_crosses_once_for_each_node_or_rank_with_little_else(ranks):
    tokens, hidden, per_node = 128, 7168, ranks.setup.ranks_per_node
    ids = routing.sample(routing.Routing.UNIFORM, (8, tokens, 8), 256, seed=0)
    case = Case(8, per_node, tokens, hidden, experts=256, top_k=8, num_sms=6)  # Uneven channels.
    there, back, _ = check_traffic(ranks, case, ids, capacity=1280)

    # rows[a, b] go from rank a to rank b. In throughput mode, b has a's local rank.
    source, target = np.indices((8, 8))
    width = per_node if ranks.setup.mode == "throughput" else 1
    chosen = (ids[:, None] // 32 // width == target[..., None, None] // width).any(-1).sum(-1)
    rows = chosen * (source // per_node != target // per_node) * (source % width == target % width)
    assert there.row_bytes.tolist() == (rows * hidden * 2).tolist()
    assert back.row_bytes.tolist() == (rows.T * hidden * 2).tolist()
    control, payload = there.control_bytes + back.control_bytes, there.row_bytes + back.row_bytes
    assert (control.sum(1) < 0.02 * payload.sum(1)).all()


@pytest.mark.ranks(2, setups=[Setup(mode, 1) for mode in MODES])
def test_traffic_is_exact_for_split_rows_idle_channels_and_unused_ids(ranks):
    case = Case(2, 1, tokens=5, hidden=9004, experts=6, top_k=3, num_sms=4)
    ids = ranks.random.integers(-1, 6, (2, 5, 3), np.int32)
    check_traffic(ranks, case, ids, capacity=30)


def uneven_ids(ranks, tokens):
    """Most tokens go to rank 0. The rare others keep a message open while that pipe goes round."""
    ids = ranks.random.integers(0, 8, (8, tokens, 2), np.int32)
    return np.where(ranks.random.random(ids.shape) < 0.1, ids, 0)


@pytest.mark.ranks(8, setups=[Setup("throughput", 1)])
def test_traffic_is_exact_for_full_sparse_and_empty_pipes(ranks):
    case = Case(8, 1, tokens=200, hidden=512, experts=8, top_k=2, num_sms=2)
    ids = uneven_ids(ranks, 200)
    ids[5] = -1
    with tuning.override(message_bytes=3 * 1024, pipe_slots=MIN_PIPE_SLOTS):
        check_traffic(ranks, case, ids, capacity=3200)


@pytest.mark.ranks(8, setups=[Setup("throughput", size, hostile=True) for size in (1, 2)])
def test_the_shortest_pipes_carry_any_routing(ranks):
    with tuning.override(pipe_slots=MIN_PIPE_SLOTS):
        group = ranks.group(num_experts=8, top_k=2, hidden=64, max_tokens=200, num_sms=2)
    ids = [uneven_ids(ranks, 200) for _ in range(3)]
    ranks.check_round_trip(group, [*ids, 0 * ids[0], ranks.expert_ids(200, 2, experts=8)], 64, 3200)


@pytest.mark.ranks(2, setups=[Setup(mode, 1, hostile=True) for mode in MODES])
def test_no_flag_overtakes_its_data(ranks):
    group = ranks.group(num_experts=2, top_k=1, hidden=1024, max_tokens=64)
    ranks.check_round_trip(
        group, [ranks.expert_ids(64, 1, experts=2) for _ in range(50)], 1024, 128
    )


@pytest.mark.ranks(
    2, setups=[Setup(mode, 1, hostile) for mode in MODES for hostile in (False, True)]
)
def test_a_long_batch_needs_no_deeper_queue(ranks):
    group = ranks.group(num_experts=2, top_k=1, hidden=8, max_tokens=65536)
    inputs = ranks.layer_inputs(group, 65536, 1, 8)
    ranks.assert_equal(ranks.run(functools.partial(layer, group), *inputs), DenseLayer(*inputs).y)


@pytest.mark.ranks(4, setups=[Setup("auto", 2), Setup("auto", 2, hostile=True)])
def test_auto_mixes_the_modes_in_one_program(ranks):
    group = ranks.group(num_experts=8, top_k=2, hidden=64, max_tokens=300)
    inputs = [ranks.layer_inputs(group, tokens, 2, 64) for tokens in (128, 129, 1, 300, 7, 7, 7)]
    program = ranks.compile(lambda *all_: [layer(group, *each) for each in all_])
    text = program.lower(*inputs).as_text()
    assert (text.count("@jax_ep_plan("), text.count("@jax_ep_plan_send(")) == (2, 5)
    expected = [DenseLayer(*each).y for each in inputs]
    ranks.assert_equal([program(*inputs) for _ in range(3)], [expected] * 3)


@pytest.mark.ranks(2, setups=[Setup("latency", 1)])
def test_rows_leave_before_the_plan_is_answered(ranks):
    group = ranks.group(num_experts=2, top_k=1, hidden=8, max_tokens=4)
    program = ranks.compile(functools.partial(layer, group))
    text = program.lower(*ranks.layer_inputs(group, 4, 1, 8)).compile().as_text()
    place = {
        name: text.rindex(f'"jax_ep_{name}"')
        for name in ("plan_receive", "dispatch_send", "dispatch_weights_send")
    }
    assert max(place, key=place.get) == "plan_receive"
    assert group.transport.startswith("peer memory within nodes of 1, and NVSHMEM (")
