"""`moe.from_pretrained` on folders as people have them. test_families.py has the families."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import HIDDEN, INDEX, PREFIX, QWEN3, WIDTH, qwen3, qwen3_block, write
from commands import run
from moe_models import EXPLICIT, assert_close, make_mesh, normal

import jax_ep
from jax_ep import moe

pytest.importorskip("safetensors")
TENSORS, UP = qwen3(), PREFIX + "experts.3.up_proj.weight"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model", QWEN3, TENSORS)


def load(source, index=1, ranks=2, **options):
    mesh = make_mesh(ep=ranks)
    return moe.from_pretrained(source, index, "ep", max_tokens=8, mesh=mesh, **options)


def check(layer, params, state):
    x = normal(8, HIDDEN)
    assert_close(layer(params, state, x)[0], qwen3_block(TENSORS, x))


def packed(**weights):
    groups = {"group_0": {"weights": INT4 | weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


def test_a_block_keeps_its_dtype_and_shares_its_group(folder, capsys):
    with jax.set_mesh(mesh := make_mesh(EXPLICIT, ep=2)):
        layer, params, state = moe.from_pretrained(str(folder), 1, "ep", max_tokens=8)
        check(layer, params, state)
    sizes = {"num_experts": 4, "top_k": 2, "hidden": HIDDEN, "max_tokens": 8}
    assert layer.group is jax_ep.get_group("ep", mesh=mesh, **sizes)
    assert params["gate_up"].dtype == params["down"].dtype == jnp.bfloat16
    assert "Loading layer 1: 100%" in capsys.readouterr().err


def test_options_reach_the_layer_and_the_group(folder):
    layer, params, _ = load(folder, param_dtype=jnp.float32, group_options={"spare_slots": 1})
    assert params["down"].dtype == jnp.float32
    assert layer.group._config.spare_slots == 1


def test_the_ranks_need_not_divide_the_experts(folder):
    check(*load(folder, ranks=3))


def test_a_placement_is_followed(folder):
    layer, params, state = load(folder, placement=(placement := [[3, 0, 1], [2, 3, 0]]))
    np.testing.assert_array_equal(layer.placement(state), placement)
    np.testing.assert_array_equal(params["down"][0], TENSORS[UP.replace("up_", "down_")].T)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4"])
def test_plain_weights_are_quantised_on_request(tmp_path, format):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128}
    folder = write(tmp_path, QWEN3 | sizes, qwen3(128, 128))
    plain, *arrays = load(folder)
    layer, _, state = load(folder, quantized=format)
    assert "down_scales" in state
    jax.tree.map(np.testing.assert_array_equal, state, layer.load(plain.export(*arrays))[1])


def test_one_file_wins_over_a_leftover_index(folder):
    for path in folder.glob("*.safetensors"):
        path.unlink()
    check(*load(write(folder, QWEN3, TENSORS, lambda _: "model.safetensors")))


def test_files_may_be_links_as_in_the_cache_of_the_hub(folder, tmp_path):
    (snapshot := tmp_path / "snapshots/commit").mkdir(parents=True)
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(folder / str(number))
        (snapshot / path.name).symlink_to(f"../../model/{number}")
    check(*load(snapshot))


def test_a_config_may_come_from_windows(folder):
    (folder / "config.json").write_text(json.dumps(QWEN3, indent=2), "utf-8-sig", newline="\r\n")
    check(*load(folder))


def test_no_file_is_executed(folder):
    trap = f"open({str(folder / 'ran')!r}, 'w')"
    (folder / "modeling.py").write_text(trap)
    (folder / "pytorch_model.bin").write_text(f"cbuiltins\nexec\n(V{trap}\ntR.")
    load(write(folder, QWEN3 | {"auto_map": {"AutoModel": "modeling.Model"}}, TENSORS))
    (folder / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=f"Neither {INDEX} nor .* a pickle can run code"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("file", ["../x.safetensors", "a/../../x.safetensors", "{}", "weights.bin"])
def test_an_index_cannot_lead_outside_its_folder(folder, file):
    outside = (folder / "expert-3.safetensors").rename(folder.parent / "x.safetensors")
    index = (folder / INDEX).read_text().replace("expert-3.safetensors", file.format(outside))
    (folder / INDEX).write_text(index)
    with pytest.raises(ValueError, match=f"names the file '{file.format(outside)}'"):
        load(folder)


@pytest.mark.parametrize("file", ["config.json", "1.safetensors", "expert-3.safetensors"])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    with pytest.raises(FileNotFoundError, match=f"{file} is missing"):
        load(folder)


@pytest.mark.parametrize("file", ["config.json", INDEX, "expert-3.safetensors"])
@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:-1], lambda _: b"", lambda _: b"[]", lambda _: b"version https://git-lfs\n"],
    ids=["cut", "empty", "list", "pointer"],
)
def test_a_damaged_file_is_named(folder, file, damage):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(ValueError, match=f"{file} is damaged"):
        load(folder)


def test_a_file_that_lacks_what_the_index_says_is_named(folder):
    (folder / "expert-2.safetensors").write_bytes((folder / "expert-3.safetensors").read_bytes())
    with pytest.raises(ValueError, match=r"expert-2.safetensors is damaged: it lacks .*experts.2"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"`{UP}` of .* is missing"),
        ({PREFIX + "gate.weight": None}, "mlp.gate.weight` of .* is missing"),
        ({PREFIX + "shared_expert_gate.weight": TENSORS[UP]}, "Nothing uses .*shared_expert_gate"),
        ({UP + "_scale": TENSORS[UP]}, f"Nothing uses the tensor `{UP}_scale`"),
        ({UP.replace("3", "4"): TENSORS[UP]}, r"Nothing uses .*experts\.4"),
        ({UP: TENSORS[UP].T.copy()}, rf"`{UP}` .* is bfloat16\[32, 64\], but .*\[64, 32\]"),
        ({UP: np.float32(TENSORS[UP])}, f"`{UP}` .* is float32"),
        ({UP.replace("3", "0"): np.int8(TENSORS[UP])}, "has the dtype int8, but `quantization_"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, changes, message):
    tensors = {name: x for name, x in (TENSORS | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, QWEN3, tensors))


def test_fp8_needs_its_scales_and_stays_fp8(tmp_path):
    config = QWEN3 | {"quantization_config": FP8}
    values = {n: x.astype(jnp.float8_e4m3fn) for n, x in TENSORS.items() if "experts" in n}
    with pytest.raises(ValueError, match=r"gate_proj.weight_scale_inv` of .* is missing"):
        load(write(tmp_path, config, TENSORS | values))
    scales = {name + "_scale_inv": np.ones((1, 1), np.float32) for name in values}
    with pytest.raises(ValueError, match=r"`quantized` is 'int4', but .* stored as 'fp8'"):
        load(write(tmp_path, config, TENSORS | values | scales), quantized="int4")


def test_fp8_in_stacks_must_have_whole_blocks_of_gate(tmp_path):
    def stacks(width):
        tensors = {PREFIX + "gate.weight": TENSORS[PREFIX + "gate.weight"]}
        for name, shape in {"gate_up": (2 * width, HIDDEN), "down": (HIDDEN, width)}.items():
            name = f"{PREFIX}experts.{name}_proj"
            tensors[name] = normal(4, *shape).astype(jnp.float8_e4m3fn)
            tensors[name + "_scale_inv"] = normal(4, *(-(-size // 128) for size in shape))
        config = QWEN3 | {"quantization_config": FP8, "moe_intermediate_size": width}
        return write(tmp_path, config, tensors, lambda _: "model.safetensors"), tensors

    folder, tensors = stacks(256)
    state = load(folder)[2]
    for ours, theirs in (("gate_up", "gate_up_proj"), ("gate_up_scales", "gate_up_proj_scale_inv")):
        np.testing.assert_array_equal(state[ours], tensors[f"{PREFIX}experts.{theirs}"])
    with pytest.raises(ValueError, match="blocks of 128 across a gate and an up projection of 64"):
        load(stacks(64)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "longcat_flash"}, "`model_type` is 'longcat_flash' .* only .*'mixtral'"),
        ({"norm_topk_prob": None}, "lacks `norm_topk_prob`"),
        ({"moe_intermediate_size": WIDTH // 2}, r"call for bfloat16\[32, 32\]"),
        ({"hidden_act": "gelu"}, "`hidden_act` is 'gelu'"),
        ({"swiglu_limit": 7.0}, "`swiglu_limit` is 7.0"),
        ({"scoring_func": "sigmoid"}, "`scoring_func` is 'sigmoid'"),
        ({"routed_scaling_factor": 2.5}, "`routed_scaling_factor` is 2.5"),
        ({"model_type": "deepseek_v3", "topk_method": "greedy"}, "`topk_method` is 'greedy'"),
        ({"quantization_config": {"quant_method": "awq"}}, "`quant_method` is 'awq'"),
        ({"quantization_config": FP8 | {"activation_scheme": "static"}}, "is 'static'"),
        ({"quantization_config": FP8 | {"weight_block_size": [1, 32]}}, r"is \[1, 32\]"),
        ({"quantization_config": packed(group_size=128)}, "`group_size` is 128"),
        ({"quantization_config": packed(symmetric=False)}, "`symmetric` is False"),
        ({"quantization_config": packed() | {"transform_config": {"a": 1}}}, "`transform_config`"),
    ],
)
def test_what_is_not_implemented_is_refused(folder, changes, message):
    (folder / "config.json").write_text(json.dumps(QWEN3 | changes))
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_a_layer_that_routes_by_token_ids_is_refused(tmp_path):
    config = {"model_type": "deepseek_v4", "routed_scaling_factor": 1, "swiglu_limit": 1}
    tensors = {f"layers.1.ffn.gate.{name}": TENSORS[UP] for name in ("weight", "tid2eid")}
    with pytest.raises(ValueError, match="by a table of token ids"):
        load(write(tmp_path, QWEN3 | config, tensors))


@pytest.mark.parametrize("index", [0, 2, -1])
def test_a_layer_with_no_experts_is_refused(folder, index):
    with pytest.raises(ValueError, match=rf"Layer {index} of .* is dense or absent.* are \[1\]"):
        load(folder, index)


def test_wrong_arguments_are_refused(folder):
    with pytest.raises(TypeError, match="`index` is '1'"):
        load(folder, "1")
    with pytest.raises(ValueError, match="found no mesh"):
        moe.from_pretrained(folder, 1, "ep", max_tokens=8)
    with pytest.raises(ValueError, match="`revision` is 'main', but"):
        load(folder, revision="main")
    for source in (folder / "config.json", folder / "typo", str(folder / "typo")):
        with pytest.raises(FileNotFoundError, match=f"{source} is not a folder"):
            load(source)


def test_the_extra_is_named_if_it_is_missing():
    code = "import sys; sys.modules['safetensors'] = None; from jax_ep import moe\n"
    code += "moe.from_pretrained('.', 0, 'ep', max_tokens=1)"
    assert "its `pretrained` extra" in run([sys.executable, "-c", code], status=1)
