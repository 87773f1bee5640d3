"""`overlap_report` and the annotations. tests/schedules has them against XLA's GPU compiler."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_ep
from jax_ep._backends import scheduling
from jax_ep._backends.targets import Target
from jax_ep._ops.overlap import read_schedule
from jax_ep._runtime.topology import host_size

PROGRAM = """HloModule m, is_scheduled=true

%fused (p: f32[2,2]) -> f32[2,2] {
  %p = f32[2,2]{1,0} parameter(0)
  ROOT %d = f32[2,2]{1,0} dot(%p, %p), metadata={op_name="jit(f)/shared/dot_general"}
}

%wrapped (q: f32[2,2]) -> f32[2,2] {
  %q = f32[2,2]{1,0} parameter(0)
  ROOT %c = f32[2,2]{1,0} custom-call(%q), custom_call_target="jax_ep_a_new_operation"
}, execution_thread="parallel"

%body (x: f32[2,2]) -> f32[2,2] {
  %x = f32[2,2]{1,0} parameter(0)
  %s = (s32[9]{0}, s32[4]{0}) custom-call(%x), custom_call_target="jax_ep_plan_send"
  %t = s32[4]{0} get-tuple-element(%s), index=1
  %blas = (f32[2,2]{1,0}, s8[9]{0}) custom-call(%x, %x), custom_call_target="__cublas$lt$matmul"
  %r = s32[9]{0} custom-call(%t, %x), custom_call_target="jax_ep_plan_receive"
  ROOT %late = f32[2,2]{1,0} custom-call(%t, %x), custom_call_target="jax_ep_combine_receive"
}

ENTRY %main (a: f32[2,2]) -> f32[2,2] {
  %a = f32[2,2]{1,0:S(1)} parameter(0)
  %before = f32[2,2]{1,0} fusion(%a), kind=kCustom, calls=%fused
  %start = ((f32[2,2]{1,0}), f32[2,2]{1,0}) call-start(%a), to_apply=%wrapped
  %view = f32[4]{0} bitcast(%a)
  %under = f32[2,2]{1,0} fusion(%a), kind=kCustom, calls=%fused
  %sum = f32[2,2]{1,0} add(%a, %a), metadata={op_name="jit(f)/add"}
  %done = f32[2,2]{1,0} call-done(%start)
  %loop = f32[2,2]{1,0} while(%done), condition=%fused, body=%body
  ROOT %sync = f32[2,2]{1,0} custom-call(%loop), custom_call_target="jax_ep_combine"
}
"""


def test_the_report_has_each_call_and_only_the_work_inside_it():
    report = read_schedule(PROGRAM)
    assert [(t.operation, t.mode, t.gemms, t.other_work, t.exposed) for t in report.transfers] == [
        ("a_new_operation", "throughput", ("jit(f)/shared/dot_general",), ("jit(f)/add",), False),
        ("plan", "latency", ("blas",), (), False),
        ("combine", "latency", (), (), True),
        ("combine", "throughput", (), (), True),
    ]
    assert str(report).splitlines() == [
        "transfer         mode        in  under it",
        "a_new_operation  throughput  -   1 GEMM of shared, 1 other kernel",
        "plan             latency     -   1 GEMM",
        "combine          latency     -   exposed: its send half is elsewhere",
        "combine          throughput  -   exposed: it runs on the compute stream",
    ]


def test_a_grouped_gemm_counts_as_one_and_transformations_are_named_plainly():
    scope = "jit(f)/transpose(jvp(jit(g)))/transpose(jvp(jvp()))/jax_ep_gemm_hopper/ffi_call"
    target = "jax_ep_gemm_hopper_multiply"
    kernel = f'custom-call(%a), custom_call_target="{target}", metadata={{op_name="{scope}"}}'
    report = read_schedule(PROGRAM.replace('add(%a, %a), metadata={op_name="jit(f)/add"}', kernel))
    assert "1 GEMM of shared, 1 GEMM of backward\n" in str(report)


def test_a_program_without_the_kernels_says_so():
    report = jax_ep.overlap_report(jax.jit(lambda x: x @ x).lower(np.eye(2)).compile())
    assert report.transfers == ()
    assert "calls none of jax_ep's kernels" in str(report)


def test_a_program_that_is_not_compiled_is_refused():
    with pytest.raises(TypeError, match=r"got a Lowered.*\.compile\(\)"):
        jax_ep.overlap_report(jax.jit(abs).lower(1.0))


@pytest.mark.parametrize("operation", ["plan", "dispatch", "a_new_operation"])
def test_whole_calls_take_the_collective_stream_from_jax_0_12_1(operation):
    stream = scheduling.annotations(Target(operation, "throughput"), True).get(
        "_xla_stream_annotation"
    )
    assert stream == ("collective" if jax.__version_info__ >= (0, 12, 1) else None)
    assert scheduling.annotations(Target(operation, "throughput"), False) == {}


def test_whole_calls_stay_off_several_collective_streams(monkeypatch):
    flag = "--xla_gpu_experimental_enable_collective_multi_streaming"
    monkeypatch.setattr(scheduling, "OVERLAPS_CUSTOM_CALLS", True)
    monkeypatch.setenv("XLA_FLAGS", f"{flag}=false")
    assert scheduling.annotations(Target("dispatch", "throughput"), True)
    monkeypatch.setenv("XLA_FLAGS", f"{flag}=true --xla_gpu_autotune_level=0")
    with pytest.warns(UserWarning, match="Take it out of XLA_FLAGS"):
        assert scheduling.annotations(Target("dispatch", "throughput"), True) == {}


@pytest.mark.parametrize(("axes", "size"), [(("ep",), 4), (("dp",), 1), (("dp", "ep"), 4)])
def test_a_compile_only_node_is_the_ranks_that_share_a_host(axes, size):
    devices = np.array([SimpleNamespace(process_index=n // 4) for n in range(24)]).reshape(3, 8)
    assert host_size(SimpleNamespace(axis_names=("dp", "ep"), devices=devices), axes) == size
