"""The Granite example against `transformers`, which runs in a process of its own.

JAX_EP_GRANITE names a hub model or a folder, instead of a small random model.
JAX_EP_TORCH_PYTHON names a Python with PyTorch and `transformers`, if this one has none.
"""

import json
import os
import shutil
import sys

import checkpoint
import jax
import numpy as np
import pytest
import tasks
from commands import TESTS, run
from flax import nnx
from jax.sharding import Mesh

pytestmark = [pytest.mark.models, pytest.mark.timeout(1800)]
EXAMPLE = [sys.executable, TESTS.parent / "examples/granite/main.py"]
PROMPTS = range(3)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The model's folder, and the arrays of reference.py."""
    scratch, name = tmp_path_factory.mktemp("granite"), os.environ.get("JAX_EP_GRANITE")
    folder, flags = (checkpoint.find(name), []) if name else (scratch, ["--random"])
    python = os.environ.get("JAX_EP_TORCH_PYTHON", sys.executable)
    run([python, TESTS / "examples/reference.py", scratch / "r.npz", folder, *flags], timeout=900)
    return folder, np.load(scratch / "r.npz")


def test_logits_and_greedy_text_are_those_of_transformers(reference):
    folder, expected = reference
    config, mesh = checkpoint.read_config(folder), Mesh(np.array(jax.devices()[:8]), ("ep",))
    prompts, answers = (
        [expected[f"{x}{i}"].tolist() for i in PROMPTS] for x in ("prompt", "answer")
    )
    tokens, is_token = tasks.pad([a + b for a, b in zip(prompts, answers, strict=True)], mesh.size)
    capacity = 0.25  # Small, so that layers take several rounds.
    model = checkpoint.load(folder, mesh, tokens.shape[1], "float32", capacity_factor=capacity)

    forward = nnx.jit(lambda model, *batch: model.logits(model(*batch)[0]))
    logits = np.asarray(forward(model, tasks.put(tokens, mesh), tasks.put(is_token, mesh)))
    for i in PROMPTS:
        wanted = expected[f"logits{i}"]
        error = abs(logits[i, is_token[i]] - wanted).max() / abs(wanted).max()
        print(f"prompt {i}: the largest error is {error:.1e} of the largest logit")
        assert error < 1e-3

    assert min(len(set(answer)) for answer in answers) > 3, "the reference only repeats itself"
    assert tasks.generate(model, prompts, 32, config.group(mesh, 1, mode="latency")) == answers


def test_the_example_answers_and_learns(reference):
    options = ["--model", reference[0], "--prompt", "Hello?", "--tokens", 4]
    answer, table = run([*EXAMPLE, *options], timeout=1500).split("> Hello?\n")[1].split("\nstep ")
    losses = [float(line.split()[1]) for line in table.splitlines()[1:]]
    assert answer.strip()
    assert losses[0] > losses[1] > losses[2]


def test_the_perplexity_is_that_of_transformers(reference, tmp_path):
    folder, expected = reference
    (text := tmp_path / "text").write_text(str(expected["text"]))
    program = EXAMPLE[0], EXAMPLE[1].with_name("perplexity.py")
    output = run([*program, text, "--model", folder, "--format", "bf16"], timeout=1500)
    found = float(output.split("bf16: perplexity ")[1].split()[0])
    assert found == pytest.approx(expected["perplexity"], rel=0.03)


def test_a_wrong_checkpoint_is_refused(reference, tmp_path):
    shutil.copy(reference[0] / "config.json", tmp_path)
    with pytest.raises(FileNotFoundError, match=r"nor model\.safetensors was found"):
        checkpoint.load(tmp_path, Mesh(np.array(jax.devices()[:1]), ("ep",)), 1, "float32")

    other = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "mixtral"}
    (tmp_path / "config.json").write_text(json.dumps(other))
    with pytest.raises(ValueError, match="`model_type` 'mixtral'"):
        checkpoint.read_config(tmp_path)
