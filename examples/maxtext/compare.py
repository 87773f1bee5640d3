"""Trains small models with MaxText's trainer, with and without jax_ep, and compares every step.

python examples/maxtext/compare.py [--gpu] [--model NAME] [key=value ...]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HERE = Path(__file__).resolve().parent
MAXTEXT = ("-m", "maxtext.trainers.pre_train.train")
WITH_JAX_EP = (str(HERE / "train.py"),)
DENSE = "sparse_matmul=false"  # MaxText's sparse path needs `ragged_all_to_all`, which CPUs lack.

CPUS = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "8",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # They would take longer than the steps.
}
# On a GPU the baseline has all of the batch, and jax_ep's two processes share the card.
GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
ON_GPU = """hardware=gpu matmul_precision=highest per_device_batch_size={batch}
    ici_expert_parallelism={ranks} ici_fsdp_parallelism=1 ici_tensor_parallelism=1"""
TWO_RANKS = ("-m", "jax_ep", "launch", "-n", "2", "--share-gpu")

# MaxText's own model files, at a small size. Only arguments can override such a file.
SIZES = "vocab_size=256 base_emb_dim=64 base_mlp_dim=96 base_moe_mlp_dim=96 base_num_query_heads=4"
PLAIN = "base_num_decoder_layers=2 base_num_kv_heads=2 head_dim=16"
MODELS = {
    "mixtral": f"model_name=mixtral-8x7b {SIZES} {PLAIN}",
    "deepseek-v3": f"""model_name=deepseek3-671b {SIZES}
        base_num_decoder_layers=3 first_num_dense_layers=1 base_num_kv_heads=4
        q_lora_rank=32 kv_lora_rank=16 qk_nope_head_dim=16 qk_rope_head_dim=8 v_head_dim=16
        num_experts=16 num_experts_per_tok=4 n_routing_groups=4 topk_routing_group=2
        routed_bias_update_rate=0.01 moe_use_megatron_seq_aux_loss=true""",
    "qwen3": f"model_name=qwen3-30b-a3b {SIZES} {PLAIN} num_experts=16 num_experts_per_tok=4",
    "gpt-oss": f"model_name=gpt-oss-20b {SIZES} {PLAIN} num_experts=8 mlp_activations_limit=1",
    "llama4": f"""model_name=llama4-17b-16e {SIZES} {PLAIN}
        inhomogeneous_layer_cycle_interval=2 nope_layer_interval=2""",
    "gemma4": f"""model_name=gemma4-26b {SIZES} {PLAIN} num_experts=16 num_experts_per_tok=4
        base_num_decoder_layers=6 global_head_dim=16 adam_eps=1e-2""",
}
TRANSFER = r'(?: all-to-all\(|custom_call_target="jax_ep_(?:dispatch|combine))'
DEFAULT_MODELS = ("mixtral", "deepseek-v3")
METRICS = ("loss", "moe_lb_loss", "raw_grad_norm")
TOLERANCE = 1e-5  # Relative. In float32, the two runs differ only in the order of their sums.
SMALLEST_FALL = 0.1  # Of the loss, as a share of the first.


class Run(NamedTuple):
    metrics: np.ndarray  # [steps, METRICS]
    forward: int  # jax_ep's transfers in the compiled training step.
    backward: int


def train(
    program: Sequence[str], settings: Sequence[str], devices: Mapping[str, str] = CPUS
) -> Run:
    """Runs a trainer in a process of its own. `program` is what follows `python`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        dump = f"--xla_dump_to={folder} --xla_dump_hlo_module_re=train_step --xla_dump_hlo_as_text"
        environment = os.environ | {
            "DECOUPLE_GCLOUD": "TRUE",
            "HF_HUB_OFFLINE": "1",
            **devices,
            "XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {dump}",
        }
        outputs = f"base_output_directory={folder}", f"metrics_file={folder / 'metrics'}"
        command = [sys.executable, *program, str(HERE / "small.yml"), *settings, *outputs]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"`{' '.join(command)}` failed:\n{done.stderr[-4000:]}")
        return _read(folder)


def train_both(settings: Sequence[str], on_gpu: bool) -> tuple[Run, Run]:
    """The baseline, and the run with jax_ep."""
    jobs: list[Any] = [(MAXTEXT, [*settings, DENSE]), (WITH_JAX_EP, settings)]
    if on_gpu:
        one, two = ([*settings, *ON_GPU.format(ranks=n, batch=8 // n).split()] for n in (1, 2))
        first = {"JAX_CUDA_VISIBLE_DEVICES": "0"}
        jobs = [(MAXTEXT, [*one, DENSE], GPU | first), ((*TWO_RANKS, *WITH_JAX_EP), two, GPU)]
    with ThreadPoolExecutor() as pool:
        baseline, ours = pool.map(lambda job: train(*job), jobs)
    return baseline, ours


def _read(folder: Path) -> Run:
    records = map(json.loads, (folder / "metrics").read_text().splitlines())
    # Every process writes each step.
    steps = {each["step"]: each for each in records if "learning/loss" in each}.values()
    metrics = np.array([[step[f"learning/{name}"] for name in METRICS] for step in steps])
    compiled = "".join(path.read_text() for path in folder.glob("*after_optimizations.txt"))
    scopes = re.findall(rf'{TRANSFER}.*op_name="([^"]*)/jax_ep/', compiled)
    backward = sum("transpose(" in scope for scope in scopes)
    return Run(metrics, len(scopes) - backward, backward)


def differences(baseline: Run, ours: Run) -> np.ndarray:
    return np.abs(ours.metrics - baseline.metrics) / np.maximum(np.abs(baseline.metrics), 1e-30)


def failures(baseline: Run, ours: Run, tolerance: float = TOLERANCE) -> list[str]:
    """Each condition is written so that NaN fails it."""
    first, last = baseline.metrics[[0, -1], 0]
    conditions = {
        "jax_ep ran in the baseline": baseline.forward == baseline.backward == 0,
        "jax_ep did not run both forward and backward": ours.forward > 0 and ours.backward > 0,
        f"the loss went only from {first:.4f} to {last:.4f}": last < (1 - SMALLEST_FALL) * first,
    }
    for name, worst in zip(METRICS, differences(baseline, ours).max(0), strict=True):
        conditions[f"{name} differs by {worst:.1e}, over {tolerance:.0e}"] = worst <= tolerance
    return [failure for failure, holds in conditions.items() if not holds]


def report(model: str, baseline: Run, ours: Run) -> None:
    print(f"\n{model}\nstep    MaxText  with jax_ep")
    for step, (theirs, our) in enumerate(zip(baseline.metrics, ours.metrics, strict=True)):
        print(f"{step:4d} {theirs[0]:10.6f} {our[0]:12.6f}")
    for name, worst in zip(METRICS, differences(baseline, ours).max(0), strict=True):
        print(f"largest relative difference in {name}: {worst:.1e}")
    print(
        f"jax_ep's transfers in the compiled step: {ours.forward} forward and {ours.backward} "
        f"backward; {baseline.forward + baseline.backward} in the baseline",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add(
        "--model",
        action="append",
        choices=MODELS,
        help="may be repeated; by default, the first two",
    )
    add("--gpu", action="store_true", help="train on one GPU, and not on eight CPU devices")
    add("--tolerance", type=float, default=TOLERANCE, help="relative; the default suits float32")
    add("settings", nargs="*", metavar="key=value", help="MaxText's options, for both runs")
    arguments = parser.parse_args()
    found = []
    for model in arguments.model or DEFAULT_MODELS:
        settings = [*MODELS[model].split(), *arguments.settings]
        try:
            runs = train_both(settings, arguments.gpu)
        except RuntimeError as error:
            sys.exit(str(error))
        report(model, *runs)
        found += [f"{model}: {failure}" for failure in failures(*runs, arguments.tolerance)]
    if found:
        sys.exit("\n".join(["\nFAILED", *found]))
    print("\nThe losses are the same with and without jax_ep.")


if __name__ == "__main__":
    main()
