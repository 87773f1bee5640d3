"""MaxText's trainer with and without jax_ep."""

import re
import shlex
import sys

import compare
import numpy as np
import options
import pytest
from commands import launch, run

pytestmark = [pytest.mark.maxtext, pytest.mark.timeout(600)]

CONFIG = str(compare.HERE / "small.yml")
MIXTRAL = compare.MODELS["mixtral"].split()
UNWEIGHTED = f"""
import runpy, sys, jax_ep
right = jax_ep.expert_mlp
jax_ep.expert_mlp = lambda x, ids, weights, *rest, **named: right(
    x, ids, 0 * weights + 1 / ids.shape[1], *rest, **named
)
sys.path.insert(0, {str(compare.HERE)!r})
runpy.run_path({compare.WITH_JAX_EP[0]!r}, run_name="__main__")
"""


def mesh(**sizes):
    sizes = {"fsdp": 1, "expert": 2, "tensor": 1} | sizes
    return " ".join(f"ici_{axis}_parallelism={size}" for axis, size in sizes.items())


def run_compare(arguments=""):
    return run([sys.executable, compare.__file__, *arguments.split()], timeout=600)


@pytest.fixture(scope="module")
def baseline():
    return compare.train(compare.MAXTEXT, [*MIXTRAL, compare.DENSE])


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Checks the config that MaxText makes of some arguments."""
    monkeypatch.setenv("DECOUPLE_GCLOUD", "TRUE")
    from maxtext.configs import pyconfig

    common = ["", CONFIG, *MIXTRAL, "ici_data_parallelism=-1", f"base_output_directory={tmp_path}"]
    return lambda *settings: options.check(pyconfig.initialize([*common, *settings]))


def test_mixtral_and_deepseek_have_the_same_losses():
    output = run_compare()
    assert re.search(r"(?ms)^mixtral$.*^deepseek-v3$.*^The losses are the same", output)


def test_unweighted_experts_fail_the_comparison(baseline):
    faulty = compare.train(["-c", UNWEIGHTED], MIXTRAL)
    assert compare.failures(baseline, faulty)[0].startswith("loss differs")


def test_equal_losses_alone_do_not_pass(baseline):
    ours = baseline._replace(forward=1, backward=1)
    assert not compare.failures(baseline, ours)
    assert "did not run" in compare.failures(baseline, baseline)[0]
    assert "in the baseline" in compare.failures(ours, ours)[0]
    assert "differs by nan" in compare.failures(baseline, ours._replace(metrics=np.nan))[0]
    flat = [each._replace(metrics=np.ones((2, 3))) for each in (baseline, ours)]
    assert "went only" in compare.failures(*flat)[0]


@pytest.mark.parametrize(
    "settings",
    [
        "sparse_matmul=false",
        "capacity_factor=1.25",
        "ragged_buffer_factor=1.5 mlp_activations_limit=7",
        "quantization=int8",
        "mlp_activations=[silu,gelu]",
        "use_ring_of_experts=true",
        "shard_exp_on_fsdp=true ici_expert_parallelism=1 ici_tensor_parallelism=1",
        "lora.enable_lora=true lora.lora_rank=4",
    ],
)
def test_a_refusal_names_the_option_and_a_remedy_that_works(check, settings):
    with pytest.raises(ValueError, match=f"`{settings.split('=')[0]}` is") as error:
        check(*settings.split())
    remedies = re.findall(r"Pass `(.*)`\.", str(error.value))
    check(*settings.split(), *shlex.split(" ".join(remedies)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "`decoder_block` is 'llama2', but must be one of"),
        ([*MIXTRAL, *mesh(fsdp=8, expert=1).split()], "`ici_expert_parallelism` above 1"),
    ],
    ids=["no-experts", "one-rank"],
)
def test_the_trainer_refuses_a_run_in_which_jax_ep_has_no_work(tmp_path, settings, message):
    arguments = [CONFIG, *settings, f"base_output_directory={tmp_path}"]
    command = [sys.executable, *compare.WITH_JAX_EP, *arguments]
    assert message in run(command, status=1, JAX_NUM_CPU_DEVICES="8")


VARIANTS = {
    "qwen3": "--model qwen3",
    "gpt-oss": "--model gpt-oss",
    "llama4": "--model llama4",
    "gemma4": "--model gemma4 --tolerance 1e-3",
    "no-tensor-axis": f"--model gpt-oss {mesh(fsdp=2, expert=4)}",
    "pipeline": f"--model mixtral {mesh(pipeline=2, tensor=2)}",
    "sequence": f"--model mixtral {mesh(context=2, tensor_sequence=2)} remat_policy=minimal",
    "accumulated": "--model deepseek-v3 gradient_accumulation_steps=2 prefuse_moe_weights=true",
    "bfloat16": f"--model mixtral --tolerance 2e-2 {mesh(expert=8)} dtype=bfloat16",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_has_the_same_losses(name):
    run_compare(VARIANTS[name])


def test_a_variant_that_only_the_sparse_path_has_gives_its_losses():
    """The dense path refuses explicit sharding, and lets the router's bias into this loss."""
    # With more axes, the sparse path would log the balance loss of only a part of the batch.
    variant = f"{mesh(expert=8)} shard_mode=explicit moe_use_megatron_seq_aux_loss=false"
    settings = f"{compare.MODELS['deepseek-v3']} {variant}".split()
    ring = compare.train(compare.MAXTEXT, [*settings, "use_ring_of_experts=true", "megablox=false"])
    assert not compare.failures(ring, compare.train(compare.WITH_JAX_EP, settings))


def test_a_variant_on_two_processes_has_the_same_losses(baseline, tmp_path):
    settings = [*MIXTRAL, *mesh().split(), "per_device_batch_size=4"]
    output = launch(
        "cpu", 2, *compare.WITH_JAX_EP, CONFIG, *settings, f"base_output_directory={tmp_path}"
    )
    losses = dict(re.findall(r"completed step: (\d+),.* loss: ([\d.]+)", output))
    expected = baseline.metrics[:, 0]  # The log has three decimals.
    np.testing.assert_allclose([float(loss) for loss in losses.values()], expected, atol=1e-3)
