"""`jax-ep bench`. Nothing here asserts a speed."""

import json

import jax
import numpy as np
import pytest
from commands import JAX_EP, run
from jax.sharding import Mesh

import jax_ep
from jax_ep import _api
from jax_ep._bench import baseline, routing, verify
from jax_ep._bench.routing import Routing
from jax_ep._bench.workload import Case, Workload

SMALL = Case(6, 16, 8, 2, Routing.UNIFORM, "xla", None, False)


@pytest.fixture
def work():
    return Workload(SMALL, Mesh(np.array(jax.devices()[:2]), ("ep",)))


@pytest.mark.parametrize(
    "where", ["--platform=cpu", pytest.param("--share-gpu", marks=pytest.mark.gpu)]
)
def test_bench_reports_every_call_and_writes_json(where, tmp_path):
    sizes = ["--tokens=16", "--hidden=64", "--routing=recorded"]
    output = run([*JAX_EP, "bench", "-n2", where, *sizes, "--json", tmp_path / "results.json"])
    report = json.loads((tmp_path / "results.json").read_text())
    assert "Results checked" in output
    assert (report["ranks"], report["floor_bytes"]) == (2, 16 * 9 * 64 * 2)
    assert [row["call"] for row in report["results"]] == [
        "plan + dispatch",
        "combine",
        "plan",
        "plan + dispatch",
        "combine",
    ]
    assert all(0 < row["min_us"] <= row["average_us"] <= row["max_us"] for row in report["results"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--routing=recorded", "--experts=64"], "has 32 experts and top-8, not 64"),
        (["--routing=group-limited", "--experts=12"], "Use a larger multiple of 8"),
        (["--experts=9", "--platform=cpu"], "Pad to 16"),
        (["--json=no/such/folder.json"], "cannot write in no/such"),
        (["--share-gpu"], "Add -n 8"),
        (["--link-rate=50", "--ranks-per-node=4", "--platform=cpu"], "needs the cuda back end"),
    ],
)
def test_bad_benchmarks_say_why(arguments, message):
    assert message in run([*JAX_EP, "bench", *arguments], status=2)


@pytest.mark.parametrize("kind", Routing)
def test_a_token_chooses_different_experts(kind):
    ids = np.sort(routing.sample(kind, (8, 512, 8), 32, seed=1))
    assert ids.shape == (8, 512, 8)
    assert (np.diff(ids, prepend=-1, append=32) > 0).all()
    groups = (np.diff(ids // 4) > 0).sum(-1) + 1
    assert (groups.max() <= 4) == (kind is Routing.GROUP_LIMITED)
    load = np.bincount(ids.ravel())
    assert (load.max() > 1.5 * load.mean()) == (kind in (Routing.SKEWED, Routing.RECORDED))


def test_link_bytes_count_a_token_once_for_each_other_rank(work):
    pairs = [
        len({e // 4 for e in token} - {rank})
        for ids in work.routings
        for rank in range(2)
        for token in ids[rank]
    ]
    assert work.link_bytes() == round(sum(pairs) / 2 / work.chain * 32)


@pytest.mark.parametrize("call", ["dispatch", "combine"])
def test_the_check_sees_one_lost_row(work, monkeypatch, call):
    group = jax_ep.Group(work.mesh, "ep", num_experts=8, top_k=2, hidden=16, max_tokens=6)
    assert verify.count_wrong_values(work, group) == 0
    sound = getattr(_api, call)
    monkeypatch.setattr(_api, call, lambda *xs, **options: sound(*xs, **options).at[1].set(7))
    assert verify.count_wrong_values(work, group) > 0


def test_the_baseline_is_a_whole_round_trip():
    ids = routing.sample(Routing.UNIFORM, (1, 6, 2), 8, seed=0)[0]
    x, weights = np.arange(24.0, dtype=np.float32).reshape(6, 4), ids.astype(np.float32)
    y = baseline.combine(
        baseline.dispatch(jax.numpy.asarray(x), ids, 4), baseline.routes_back(ids, 4), weights
    )
    np.testing.assert_array_equal(y, x * weights.sum(1, keepdims=True))
