"""The overlap examples on CPU devices, and their measurement."""

import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run
from jax.sharding import Mesh
from overlap_examples import FOLDER, decode, micro_batches, parts, shared_expert

import jax_ep

QUICKLY = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


def plain_moe(group, layer, x):
    plan, weights = parts.route(group, layer, x)
    rows = parts.mlp("experts", layer.experts, jax_ep.dispatch(x, plan))
    return parts.mlp("shared", layer.shared, x) + jax_ep.combine(rows, plan, weights)


def plain_stack(group, layers, batches):
    def block(x, layer):
        x += parts.mlp("before", layer.before, x)
        return x + plain_moe(group, layer, x), None

    return jax.lax.map(lambda x: jax.lax.scan(block, x, layers)[0], batches)


def plain_training_step(group, layers, x):
    return jax.value_and_grad(lambda layers: jnp.square(plain_stack(group, layers, x)).sum())(
        layers
    )


def plain_decode(group, layers, x):
    def step(x, _):
        return (jnp.tanh(plain_stack(group, layers, x)),) * 2

    return jax.lax.scan(step, x, length=decode.STEPS)[1]


@pytest.mark.parametrize(
    ("module", "plain"),
    [(shared_expert, plain_moe), (micro_batches, plain_training_step), (decode, plain_decode)],
    ids=["shared_expert", "micro_batches", "decode"],
)
def test_an_example_computes_what_plain_code_does(module, plain):
    mesh, example = Mesh(np.array(jax.devices()[:2]), ("ep",)), module.EXAMPLE
    inputs = jax.tree.map(lambda x: x.astype(jnp.float32), example.inputs(mesh, parts.TINY))

    def compiled(example, group):
        lowered = example.program(mesh, group).lower(*inputs)
        return lowered.compile({"xla_backend_optimization_level": 0})

    with parts.make_group(mesh, parts.TINY, example.mode) as group:
        actual, expected = (
            jax.tree.leaves(jax.device_get(compiled(each, group)(*inputs)))
            for each in (example, example._replace(function=plain))
        )
    for ours, theirs in zip(actual, expected, strict=True):
        assert abs(ours - theirs).max() < 1e-4 * abs(theirs).max()


def test_an_example_runs_as_a_script():
    output = run([sys.executable, FOLDER / "overlap_decode.py"], **QUICKLY)
    assert float(re.search(r"the norm (\S+)", output)[1]) > 0


def test_the_measurement_runs_and_its_trace_is_drawn(tmp_path):
    run(
        [sys.executable, FOLDER / "overlap_measure.py", "--mode", "throughput", "--out", tmp_path],
        JAX_NUM_CPU_DEVICES="2",
        # On CPU devices, the programs that it compares are the same.
        JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        **QUICKLY,
    )
    results = json.loads((tmp_path / "results.json").read_text())
    for case in ("shared expert", "micro-batches"):
        each = results[f"throughput, {case}"]
        saved = each["serial_us"] - each["overlapped_us"]
        assert each["hidden"] == pytest.approx(saved / each["hideable_us"], rel=1e-2, abs=1e-3)
        assert each["same_bits"] is True

    picture = tmp_path / "timeline.svg"
    run([sys.executable, FOLDER / "overlap_draw.py", tmp_path / "throughput/kernels.json", picture])
    assert re.search(r"serial: [\d.]+ ms.*overlapped: [\d.]+ ms", picture.read_text(), re.DOTALL)


def test_the_layer_s_measurement_runs_and_parts_keep_a_token_s_bits(tmp_path):
    options = ["--parts", "2", "--runs", "3", "--out", tmp_path]
    run([sys.executable, FOLDER / "overlap_layer.py", *options], JAX_NUM_CPU_DEVICES="2", **QUICKLY)
    results = json.loads((tmp_path / "results.json").read_text())
    for name, before in {"hidden": "serial_us", "gained": "unsplit_us"}.items():
        shares = sorted((r[before] - r["split_us"]) / r["transfers_us"] for r in results["runs"])
        (least, most), median = results[name]["range"], results[name]["median"]
        assert [least, median, most] == pytest.approx(shares, abs=1e-3)
    assert results["same_bits_again"] is results["same_bits_as_unsplit"] is True
