"""`jax-ep traffic`. conformance/test_network.py holds it against the kernels themselves."""

import collections
import itertools
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from jax_ep._runtime import extension, tuning
from jax_ep._tools.bench.routing import Routing
from jax_ep._tools.cli import app
from jax_ep._tools.traffic import copies, demand, schemes
from jax_ep._tools.traffic.case import Case


def traffic(tmp_path, *arguments):
    path = tmp_path / "traffic.json"
    result = CliRunner().invoke(app, ["traffic", *arguments, "--json", str(path)])
    assert result.exit_code == 0, result.output
    return json.loads(path.read_text()), " ".join(result.output.split())


def walk(scheme, ids, per_node):
    """Follows each token, and counts the rows from one rank to another. Two experts a rank."""
    hops = collections.Counter()
    for source, tokens in enumerate(ids.tolist()):
        for token in tokens:
            chosen = [expert // 2 for expert in token if 0 <= expert < 2 * len(ids)]
            if scheme == "throughput":
                relays = {rank: rank - rank % per_node + source % per_node for rank in chosen}
                hops.update((source, relay) for relay in set(relays.values()))
                hops.update((relay, rank) for rank, relay in relays.items() if relay != rank)
            else:
                hops.update((source, rank) for rank in (chosen if scheme == "flat" else {*chosen}))
    return np.array([[hops[a, b] * (a != b) for b in range(len(ids))] for a in range(len(ids))])


@pytest.mark.parametrize("per_node", [1, 2, 3, 6])
@pytest.mark.parametrize("scheme", schemes.SCHEMES)
def test_rows_are_those_of_a_walk_token_by_token(scheme, per_node):
    case = Case(6, per_node, tokens=11, hidden=256, experts=12, top_k=4, fp8=True)
    ids = np.random.default_rng(0).integers(-2, 14, (6, 11, 4), np.int32)
    rows, nodes = walk(scheme, ids, per_node), np.arange(6) // per_node
    fp8_row = 264 if scheme == "flat" else 272
    for call, sent in (("dispatch", rows * fp8_row), ("combine", rows.T * 512)):
        flows = schemes.SCHEMES[scheme](case, demand.count(case, ids), call)
        np.testing.assert_array_equal(flows.nvlink.row_bytes, sent * (nodes[:, None] == nodes))
        np.testing.assert_array_equal(flows.network.row_bytes, sent * (nodes[:, None] != nodes))


@pytest.mark.parametrize(
    ("scheme", "call", "from_0", "from_1"),
    [
        # Two channels, of two rounds and one. Each posts a control message. Rank 0's tokens take
        # three messages, and rank 1 has an empty one in each channel. A dispatch also greets the
        # other rank. A post has a release.
        ("throughput", "dispatch", (3072, 11 * 8 + 2 * 8 + 3 * 8 + 3 * 16, 11), (0, 128, 11)),
        ("throughput", "combine", (0, 9 * 8 + 3 * 8, 9), (3072, 72, 9)),
        ("latency", "dispatch", (3072, 4 * 8 + 16 + 5 * 8, 4), (0, 48, 4)),
        ("latency", "combine", (0, 4 * 8 + 5 * 4, 4), (3072, 32, 4)),
        ("flat", "dispatch", (5120, 0, 1), (0, 0, 0)),
    ],
)
def test_a_small_case_worked_by_hand(scheme, call, from_0, from_1):
    case = Case(2, 1, tokens=3, hidden=512, experts=2, top_k=2, num_sms=2)
    ids = np.array([[[1, 1], [0, 1], [1, 1]], [[1, -1]] * 3], np.int32)
    with tuning.override(message_bytes=1024):
        flow = np.array(schemes.SCHEMES[scheme](case, demand.count(case, ids), call).network)
    assert (tuple(flow[:, 0, 1]), tuple(flow[:, 1, 0])) == (from_0, from_1)


@pytest.mark.parametrize("call", schemes.CALLS)
def test_counts_are_those_of_the_host_model(call):
    # The routing and figures of `messages_stay_full_on_32_nodes` in protocol/throughput_test.cc.
    minstd = itertools.accumulate([48271] * (32 * 256 * 8), lambda a, b: a * b % (2**31 - 1))
    ids = np.array([draw % 32 for draw in minstd], np.int32).reshape(32, 256, 8)
    case = Case(32, 1, tokens=256, hidden=512, experts=32, top_k=8, num_sms=1)
    with tuning.override(message_bytes=7 * 1024):
        flow = schemes.throughput(case, demand.count(case, ids), call).network
    # The model greets every node and has no plan. Combine's weights take the greeting's place.
    plan_messages = 2 * 32 * 31 if call == "dispatch" else 0
    assert (flow.row_bytes.sum(), flow.messages.sum()) == (57017 * 1024, 19098 + plan_messages)


@pytest.mark.parametrize(("num_ranks", "most"), [(64, 5152), (256, 10_000)])
def test_messages_stay_few_as_nodes_are_added(num_ranks, most, monkeypatch):
    monkeypatch.setattr(demand, "_MOST_SCORES", 8192 * 256)
    case = Case(num_ranks, 8, tokens=4096, hidden=7168, experts=256, top_k=8)
    wanted = demand.count(case, demand.sample(case, Routing.GROUP_LIMITED))
    for call in schemes.CALLS:
        assert schemes.throughput(case, wanted, call).network.messages.sum(1).max() <= most


@pytest.mark.parametrize("kind", [Routing.UNIFORM, Routing.GROUP_LIMITED, Routing.SKEWED])
def test_a_pool_of_tokens_stands_in_for_the_gate(kind, monkeypatch):
    case = Case(128, 8, tokens=128, hidden=8, experts=128, top_k=8)
    whole = demand.count(case, demand.sample(case, kind))
    monkeypatch.setattr(demand, "_MOST_SCORES", 512 * 128)
    pooled = demand.count(case, demand.sample(case, kind))
    for ours, theirs in zip(pooled, whole, strict=True):
        assert ours.sum() == pytest.approx(theirs.sum(), rel=0.05)
    assert pooled[0].sum(0).max() == pytest.approx(whole[0].sum(0).max(), rel=0.08)


def test_the_bound_is_the_busiest_link_at_its_rate(tmp_path):
    # Both ranks' every token chooses both experts.
    shape = ["--ranks=2", "--experts=2", "--top-k=2", "--tokens=100", "--hidden=1000"]
    report, text = traffic(tmp_path, *shape, "--ranks-per-node=1", "--link-rate=4")
    assert report["schemes"]["flat"]["dispatch"]["bound_us"] == 50
    assert report["schemes"]["latency"]["dispatch"]["network"]["busiest_bytes"] == 200_848
    assert "Flat: at least 50.0 us to dispatch" in text
    assert "lower bounds, not predictions" in text
    report, _ = traffic(tmp_path, *shape, "--nvlink-rate=40")
    assert {each["combine"]["bound_us"] for each in report["schemes"].values()} == {5}


def test_the_busiest_rank_holds_the_popular_expert(tmp_path):
    report, _ = traffic(tmp_path, "--ranks=32", "--tokens=256", "--routing=skewed")
    link = report["schemes"]["flat"]["dispatch"]["network"]
    assert link["busiest_rank"] == report["most_rows"]["rank"]
    assert link["busiest_bytes"] > 2 * link["row_bytes"]


def test_the_hierarchy_halves_the_network_bytes_under_deepseeks_gate(tmp_path):
    report, text = traffic(tmp_path, "--tokens=128", "--routing=group-limited")
    sent = {name: each["dispatch"]["network"] for name, each in report["schemes"].items()}
    assert sent["flat"]["row_bytes"] > 2 * sent["throughput"]["row_bytes"]
    assert "flat sends 2.0" in text


@pytest.mark.parametrize(
    ("per_node", "tokens", "width", "link"),
    [
        (2, 32768, 512, "nvlink"),
        (1, 32768, 512, "network"),
        (2, 256, 512, None),
        (2, 32768, 2**18, None),
    ],
    ids=["within a node", "across nodes", "too few rows", "too large an expert"],
)
def test_a_copy_is_counted_on_its_link_if_it_is_made(per_node, tokens, width, link):
    case = Case(2, per_node, tokens, hidden=2**15, experts=2, top_k=1, width=width, spare_slots=1)
    sent = {name: 3 * 2**15 * width * 2 * (name == link) for name in ("nvlink", "network")}
    assert copies.count(case, np.array([[7], [1]]) * tokens // 4) == {
        "copies": 1 if link else 0,
        "over_mean": 1 if link else 1.75,
        "bytes": {"weights": sent, "gradients": sent},
    }


def test_spare_slots_even_out_the_recorded_routing_and_change_no_other_figure(tmp_path):
    shape = ["--ranks=8", "--routing=recorded", "--tokens=16384", "--hidden=5000", "--width=1000"]
    plain, plain_text = traffic(tmp_path, *shape)
    report, text = traffic(tmp_path, *shape, "--spare-slots=2")
    lending = report["lending"]
    assert lending["over_mean"] < 1.03 < 1.3 < report["most_rows"]["over_mean"]
    assert f"send {lending['copies']} copies" in text
    assert f"gradients, in bfloat16: NVLink {30 * lending['copies']}.0 MB, network 0" in text
    assert "The figures below leave lending out" in text
    assert "lending" not in plain_text
    assert (report["schemes"], report["buffers"]) == (plain["schemes"], plain["buffers"])


def test_without_cuda_only_the_buffers_are_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(extension, "is_built", lambda: False)
    report, text = traffic(tmp_path, "--ranks=16", "--routing=recorded", "--tokens=8")
    assert report["buffers"]["latency"]["bytes"] is None
    assert report["schemes"]["latency"]["combine"]["bound_us"] > 0
    assert text.count("needs the CUDA build") == 1


@pytest.mark.skipif(not extension.is_built(), reason="built without CUDA")
def test_buffers_come_from_the_layout_or_the_limit_is_named(tmp_path):
    report, _ = traffic(tmp_path, "--ranks=16", "--tokens=128")
    assert report["buffers"]["latency"]["bytes"] > 2 * 16 * 128 * 7168 * 2
    _, text = traffic(tmp_path, "--ranks=128", "--ranks-per-node=128", "--tokens=1")
    assert "`ranks_per_node` is 128, but the kernels take at most 72" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks=4096"], "at most 2048"),
        (["--ranks=12"], "Use one of [1, 2, 3, 4, 6, 12]"),
        (["--ranks=24", "--experts=256"], "Pad to 264"),
        (["--top-k=65", "--experts=64"], "only 64 experts"),
        (["--link-rate=0"], "--link-rate is 0"),
        (["--nvlink-rate=nan"], "--nvlink-rate is nan"),
        (["--ranks=2048", "--tokens=65536"], "Lower `max_tokens`"),
        (
            ["--ranks=8", "--experts=1000000000"],
            "--experts is 1000000000, but may be at most 32768",
        ),
        (["--ranks=8", "--tokens=16000000"], "--tokens is 16000000, but may be at most 262144"),
        (["--ranks=8", f"--hidden={10**17}"], "but may be at most 262144"),
        (["--experts=512", "--top-k=256"], "--top-k is 256, but may be at most 255"),
        (["--spare-slots=9999"], "--spare-slots is 9999, but may be at most 1024"),
        (["--json=no/such/folder.json"], "cannot write in no/such"),
    ],
)
def test_bad_cases_say_why(arguments, message):
    result = CliRunner().invoke(app, ["traffic", *arguments])
    assert result.exit_code == 2
    assert message in result.output
