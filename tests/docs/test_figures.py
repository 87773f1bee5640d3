"""The manual's figures on routing and traffic are what the code gives. `-s` prints them."""

import jax
import numpy as np
import pytest
from commands import TESTS
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from oracle import Routing

import jax_ep
from jax_ep import balance
from jax_ep._tools import traffic
from jax_ep._tools.bench import routing
from jax_ep._tools.bench.routing import recorded
from jax_ep._tools.traffic.case import Case

RANKS, EXPERTS, TOKENS, TOP_K = 8, 32, 128, 8
EVERY_OTHER = np.arange(2048) % 2 == 0
OTHER_PASSAGES = np.arange(2048) < 1024


@pytest.fixture(scope="module")
def routed():
    """Each layer's ids [ranks, tokens, top_k] of the tokens that were not measured, as slots."""
    mesh = Mesh(np.array(jax.devices()[:RANKS]), ("ep",))
    options = {"top_k": TOP_K, "hidden": 8, "max_tokens": TOKENS}
    groups = {n: jax_ep.Group(mesh, "ep", num_experts=RANKS * n, **options) for n in (4, 5)}

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P("ep"), P()), out_specs=P("ep"))
    def route(ids, placement):
        return balance.route(ids, placement, groups[placement.shape[1]])

    def routed(measured, slots):
        for ids in recorded()[0]:
            unseen, loads = ids[~measured], np.bincount(ids[measured].ravel(), minlength=EXPERTS)
            if slots:
                unseen = route(unseen, balance.place(loads, num_ranks=RANKS, slots_per_rank=slots))
            yield np.asarray(unseen).reshape(RANKS, TOKENS, TOP_K), slots or EXPERTS // RANKS

    return routed


def assert_page_has(name, rows):
    print(table := "".join(f"| {' | '.join(row)} |\n" for row in rows))
    assert table in (TESTS.parent / "docs" / name).read_text()


def test_what_balancing_gains(routed):
    rows = []
    splits = {"Even-numbered tokens": EVERY_OTHER, "The first four passages": OTHER_PASSAGES}
    placements = {"Experts in order": None, "No extra slot": 4, "One extra slot on each rank": 5}
    for split, measured in splits.items():
        for placement, slots in placements.items():
            loads = [np.bincount(ids.ravel() // local) for ids, local in routed(measured, slots)]
            busiest = np.max(loads, axis=1) / (TOKENS * TOP_K)
            rows.append([split, placement, f"{np.median(busiest):.2f}", f"{busiest.max():.2f}"])
    assert_page_has("balance.md", rows)


def test_what_each_capacity_drops(routed):
    rows = []
    for factor in (1.1, 1.25, 1.5, 2):
        rows.append(row := [str(factor)])
        for slots in (None, 5):
            dropped = [
                Routing(ids, RANKS * local, int(factor * TOKENS * TOP_K)).fields["num_dropped"]
                for ids, local in routed(EVERY_OTHER, slots)
            ]
            fitting = (np.sum(dropped, axis=1) == 0).sum()
            row += [f"{fitting} of 8", f"{np.mean(dropped) / (TOKENS * TOP_K):.1%}"]
    assert_page_has("migrating.md", rows)


def schemes_of(ranks, tokens, kind):
    case = Case(ranks, 8, tokens, hidden=7168, experts=256, top_k=8, fp8=True, num_sms=16)
    return traffic.analyse(case, kind, {"nvlink": 160, "network": 50})["schemes"]


def test_the_bounds_for_decoding():
    published = {8: (77, 114), 16: (118, 195), 32: (155, 273), 64: (173, 314)}
    published |= {128: (192, 369), 256: (194, 360)}
    rows = []
    for ranks, measured in published.items():
        schemes = schemes_of(ranks, 128, routing.Routing.UNIFORM)
        rows.append(row := [str(ranks)])
        for call, theirs in zip(("dispatch", "combine"), measured, strict=True):
            row += [f"{schemes[name][call]['bound_us']:.1f}" for name in ("latency", "flat")]
            row.append(str(theirs))
    assert_page_has("traffic.md", rows)


def test_what_the_hierarchy_saves():
    rows = []
    for ranks in (16, 32, 64, 128, 256):
        schemes = schemes_of(ranks, 4096, routing.Routing.GROUP_LIMITED)
        calls = [schemes[name]["dispatch"] for name in ("throughput", "flat")]
        links = [call["network"] for call in calls]
        ours, flat = ((link["row_bytes"] + link["control_bytes"]) / 1e6 for link in links)
        bounds = [
            f"{call['bound_us']:.1f}" + ", on NVLink" * (call["bound_us"] > link["bound_us"])
            for call, link in zip(calls, links, strict=True)
        ]
        rows.append([str(ranks), f"{ours:.1f}", f"{flat:.1f}", f"{flat / ours:.1f}", *bounds])
    assert_page_has("traffic.md", rows)
