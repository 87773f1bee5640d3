"""What `moe.from_pretrained` fetches, reads and holds."""

import json
import math
import os
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from checkpoints import HIDDEN, INDEX, PREFIX, QWEN3, WIDTH, hub, qwen3, qwen3_block, write
from commands import launch
from moe_models import assert_close, make_mesh, normal

import jax_ep
from jax_ep import moe

MATRIX, ROUTER = 2 * HIDDEN * WIDTH, 2 * 4 * HIDDEN  # In bytes.


@pytest.fixture(scope="module", autouse=True)
def _needs_the_extra():
    pytest.importorskip("safetensors")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """What each of two processes says in `main`."""
    root = tmp_path_factory.mktemp("hub")
    write(root / "owner/model", QWEN3, qwen3())
    write(root / "owner/small", QWEN3, qwen3(), lambda _: "model.safetensors")
    (root / "owner/model/modeling.py").touch()
    with hub(root) as environment:
        output = launch("cpu", 2, __file__, root, **environment)
    assert set(re.findall(r"\[(\d)\] Loading layer 1: 100%", output)) == {"0"}
    return [json.loads((root / f"{process}.json").read_text()) for process in range(2)]


def test_a_process_fetches_only_the_files_that_it_needs(reports):
    everyone = {"config.json", INDEX, "1.safetensors", "expert-0.safetensors"}  # For the dtypes.
    for report, experts in zip(reports, [(0, 1), (2, 3)], strict=True):
        assert set(report["fetched"]) == everyone | {f"expert-{e}.safetensors" for e in experts}


def test_a_process_reads_only_its_own_experts(reports):
    for report, experts in zip(reports, [(0, 1), (2, 3)], strict=True):
        wanted = {f"expert-{e}.safetensors": 3 * MATRIX for e in experts}
        assert report["by expert"] == wanted | {"1.safetensors": ROUTER}


def test_under_a_tensor_axis_it_reads_only_its_part_of_each(reports):
    wanted = {f"expert-{e}.safetensors": 3 * MATRIX // 2 for e in range(4)}
    assert [x["by width"] for x in reports] == [wanted | {"1.safetensors": ROUTER}] * 2


def test_no_read_is_larger_than_one_matrix(reports):
    assert [report["largest"] for report in reports] == [MATRIX] * 2


def test_a_name_that_the_hub_lacks_is_an_error(reports):
    assert reports[0]["error"].startswith("owner/typo is not a folder, and the hub gave no config")


def mlp(module, hidden, width, matrix):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {
        f"{module}.{name}_proj.weight{ending}": entry
        for name, shape in shapes.items()
        for ending, entry in matrix(*shape).items()
    }


def deepseek(experts, hidden, width, routed, shared, quantization):
    config = {"model_type": "deepseek_v3", "n_routed_experts": experts, "n_shared_experts": 1}
    config |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1, "norm_topk_prob": True}
    config |= {"hidden_size": hidden, "moe_intermediate_size": width}
    tensors = {"gate.weight": ("BF16", experts, hidden)}
    tensors |= {"gate.e_score_correction_bias": ("F32", experts)}
    tensors |= mlp("shared_experts", hidden, width, shared)
    for expert in range(experts):
        tensors |= mlp(f"experts.{expert}", hidden, width, routed)
    return config | {"quantization_config": quantization}, tensors


def deepseek_v3():
    def fp8(out, inner):
        return {"": ("F8_E4M3", out, inner), "_scale_inv": ("F32", out // 128, inner // 128)}

    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return deepseek(256, 7168, 2048, fp8, fp8, quantization)


def compressed(format, **group):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


def glm_4_5():
    def fp8(out, inner):
        return {"": ("F8_E4M3", out, inner), "_scale": ("BF16", out, 1)}

    group = {"weights": {"strategy": "channel"}, "input_activations": {"dynamic": True}}
    return deepseek(160, 5120, 1536, fp8, fp8, compressed("float-quantized", **group))


def kimi_k2():
    def int4(out, inner):
        return {"_packed": ("I32", out, inner // 8), "_scale": ("BF16", out, inner // 32)}

    quantization = compressed("pack-quantized", weights={"group_size": 32})
    return deepseek(384, 7168, 2048, int4, lambda *shape: {"": ("BF16", *shape)}, quantization)


def gpt_oss():
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    config |= {"num_local_experts": 128, "hidden_size": 2880, "intermediate_size": 2880}
    tensors = {"router.weight": ("BF16", 128, 2880), "router.bias": ("BF16", 128)}
    for name, out in (("gate_up", 5760), ("down", 2880)):
        tensors[f"experts.{name}_proj_blocks"] = "U8", 128, out, 90, 16
        tensors[f"experts.{name}_proj_scales"] = "U8", 128, out, 90
        tensors[f"experts.{name}_proj_bias"] = "BF16", 128, out
    return config, tensors


@pytest.mark.parametrize("model", [deepseek_v3, glm_4_5, kimi_k2, gpt_oss])
def test_a_real_block_takes_little_more_room_than_its_file(tmp_path, model):
    """The file is a header and a hole, and only the shapes of the arrays are made."""
    from jax_ep.moe._pretrained.pretrained import open_pretrained

    (config, tensors), header, size = model(), {}, 0
    for name, (dtype, *shape) in tensors.items():
        start, size = size, size + math.prod(shape) * int(re.search(r"\d+", dtype)[0]) // 8
        header[PREFIX + name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": 4}))
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)

    block = open_pretrained(tmp_path, 1, "ep", max_tokens=1, mesh=make_mesh(ep=2))
    layer = moe.Layer(**block.options)
    weights = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in block.weights.items()}
    arrays = jax.tree.leaves(jax.eval_shape(layer.load, weights))
    held = sum(x.size * x.dtype.itemsize for x in arrays)
    (tmp_path / "model.safetensors").unlink()
    assert size <= held < 1.01 * size


def main(root):
    jax_ep.initialize()
    cache = root / f"cache-{jax.process_index()}"
    os.environ["HF_HUB_CACHE"], reads, report = str(cache), [], {}

    def count(mapped, index, slice_of=np.memmap.__getitem__):
        reads.append((Path(mapped.filename).name, (part := slice_of(mapped, index)).nbytes))
        return part

    def load(model, mesh, **options):
        """Returns the bytes that were taken from each file."""
        reads.clear()
        layer, *arrays = moe.from_pretrained(model, 1, "ep", max_tokens=8, mesh=mesh, **options)
        forward, x = (
            jax.jit(layer, out_shardings=jax.NamedSharding(mesh, jax.P())),
            normal(8, HIDDEN),
        )
        assert_close(forward(*arrays, x)[0], qwen3_block(qwen3(), x))
        names = {path.resolve().name: path.name for path in cache.glob("*model/snapshots/*/*")}
        return {names.get(blob): sum(n for x, n in reads if x == blob) for blob, _ in reads}

    np.memmap.__getitem__ = count
    report["by expert"] = load("owner/model", make_mesh(ep=2))
    report["fetched"] = [path.name for path in cache.glob("*/snapshots/*/*")]
    report["by width"] = load("owner/model", make_mesh(ep=1, tensor=2), tensor_axis="tensor")
    load("owner/small", make_mesh(ep=2))
    report["largest"] = max(size for _, size in reads)
    with pytest.raises(FileNotFoundError) as error:
        load("owner/typo", make_mesh(ep=2))
    report["error"] = str(error.value)
    (root / f"{jax.process_index()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
