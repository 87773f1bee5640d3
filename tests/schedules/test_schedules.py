"""What XLA makes of the examples for H100s that are not there. .ci/schedules runs these."""

import re
import sys

import jax
import jax.numpy as jnp
import pytest
from commands import TESTS, run
from overlap_examples import decode, micro_batches, parts, shared_expert

import jax_ep
from jax_ep._backends import scheduling
from jax_ep._backends.targets import CONTROL_CALLS
from jax_ep._runtime import extension

pytestmark = pytest.mark.schedules
MODES = ["throughput", "latency"]
# cuBLAS's GEMMs need no compiling. Each example is also compiled once with no option.
QUICKLY = {"xla_gpu_enable_triton_gemm": False}


def gemms_under_rows(compiled):
    """For each transfer of rows, its operation and the names of the model's parts under it."""
    return [
        (each.operation, {gemm.split("/")[-2] for gemm in each.gemms})
        for each in jax_ep.overlap_report(compiled).transfers
        if each.operation not in CONTROL_CALLS
    ]


def assert_hidden(compiled, *expected):
    found = gemms_under_rows(compiled)
    assert [operation for operation, _ in found] == [operation for operation, _ in expected]
    for (operation, under), (_, part) in zip(found, expected, strict=True):
        assert part is None or part in under, f"{operation} hides {under}, and not {part}"


SHARED = [("dispatch", "shared"), ("combine", None)]
FORWARD = [
    ("dispatch", "before"),
    ("dispatch", "experts"),
    ("combine", "experts"),
    ("combine", "shared"),
]
BACKWARD = [
    ("dispatch", "shared"),
    ("dispatch", "experts"),
    ("combine", "experts"),
    ("combine", "before"),
]


@pytest.mark.parametrize("mode", MODES)
def test_the_shared_expert_lies_inside_the_dispatch(mode):
    assert_hidden(shared_expert.EXAMPLE._replace(mode=mode).compile_for_h100s(8), *SHARED)


@pytest.mark.parametrize("mode", MODES)
def test_micro_batches_hide_every_transfer_forward_and_backward(mode):
    compiled = micro_batches.EXAMPLE._replace(mode=mode).compile_for_h100s(8)
    assert_hidden(compiled, *FORWARD, *BACKWARD)


def test_the_decode_loop_hides_every_transfer():
    assert_hidden(decode.EXAMPLE.compile_for_h100s(8), *FORWARD)


@pytest.mark.parametrize(
    ("module", "expected"),
    [(shared_expert, SHARED), (micro_batches, FORWARD + BACKWARD), (decode, FORWARD)],
    ids=["shared_expert", "micro_batches", "decode"],
)
def test_those_checks_fail_without_the_annotations(module, expected, monkeypatch):
    monkeypatch.setattr(scheduling, "annotations", lambda *_: {})
    jax.clear_caches()
    compiled = module.EXAMPLE.compile_for_h100s(8, **QUICKLY)
    jax.clear_caches()
    with pytest.raises(AssertionError, match="hides"):
        assert_hidden(compiled, *expected)


@pytest.mark.parametrize("mode", MODES)
def test_forced_serial_puts_no_gemm_under_any_call(mode):
    with scheduling.serial():
        compiled = micro_batches.EXAMPLE._replace(mode=mode).compile_for_h100s(8, **QUICKLY)
    transfers = jax_ep.overlap_report(compiled).transfers
    assert len(transfers) == 14
    assert all(f"/jax_ep_{each.operation}" in each.scope for each in transfers)
    assert all(each.exposed for each in transfers)


def independent_layers(group, layer, x):
    """Five layers and a collective, none of which depends on another."""
    return [shared_expert.moe(group, layer, x * n) for n in range(2, 7)], jax.lax.psum(x, "ep") + x


def test_every_throughput_call_shares_the_stream_of_the_collectives(tmp_path):
    example = shared_expert.EXAMPLE._replace(function=independent_layers)
    compiled = example.compile_for_h100s(8, xla_dump_to=str(tmp_path), **QUICKLY)
    (thunks,) = (path.read_text() for path in tmp_path.glob("*.thunk_sequence.txt"))
    streams = re.findall(r"kAsyncStart.* stream=(\S+),.*\n.* kCustomCall", thunks)
    assert len(streams) == len(jax_ep.overlap_report(compiled).transfers) >= 15
    assert set(re.findall(r"stream=(\S+),", thunks)) == {"communication_stream[0]"}


def test_without_overlap_a_latency_layer_on_one_node_is_three_whole_calls():
    example, mesh = shared_expert.EXAMPLE, parts.h100_mesh(8)
    size = example.size._replace(tokens=16)
    group = parts.make_group(mesh, size, "auto", overlap=False)
    compiled = example.program(mesh, group).lower(*example.shapes(mesh, size)).compile(QUICKLY)
    transfers = jax_ep.overlap_report(compiled).transfers
    assert [(each.operation, each.mode) for each in transfers] == [
        (operation, "latency") for operation in ("plan", "dispatch", "combine")
    ]
    assert_hidden(compiled, *SHARED)


def test_a_send_that_finds_no_buffer_is_reported_as_exposed():
    def dispatches(group, layer, x):
        plan, _ = parts.route(group, layer, x)
        rows = [jax_ep.dispatch(each, plan) for each in jnp.split(x, 4, axis=1)]
        return rows, parts.mlp("shared", layer.shared, x)

    example = decode.EXAMPLE._replace(function=dispatches, is_stack=False)
    report = jax_ep.overlap_report(example.compile_for_h100s(8, **QUICKLY))
    exposed = [each.exposed for each in report.transfers if each.operation == "dispatch"]
    assert exposed == [False, False, True, True]
    assert str(report).count("exposed: no buffer is free") == 2


@pytest.mark.parametrize("gpus", [8, 256])
def test_a_compile_only_group_opens_nothing_and_takes_hosts_for_nodes(gpus, monkeypatch):
    for name in ("allocate_window", "heap_join", "open_endpoint", "describe_device"):
        monkeypatch.delattr(extension.load(), name)
    with parts.make_group(parts.h100_mesh(gpus), shared_expert.EXAMPLE.size, "auto") as group:
        assert (group.backend, group.num_ranks, group.buffer_bytes) == ("cuda", gpus, 0)
        assert "compile-only" in group.transport
        # With `overlap`, only a group that spans nodes takes the latency mode by itself.
        assert group._backend.shape.latency_tokens == (0 if gpus == 8 else 128)


def test_the_command_line_reports_on_256_gpus():
    script = TESTS.parent / "examples/overlap_shared_expert.py"
    output = run([sys.executable, script, "--h100s", 256], PYTHONPATH=":".join(sys.path))
    assert re.search(r"^dispatch +throughput .* GEMMs? of shared", output, re.MULTILINE)
