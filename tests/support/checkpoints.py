"""Checkpoints for tests that need no PyTorch, and a hub on this machine that serves them."""

import contextlib
import hashlib
import http.server
import json
import threading

import jax.numpy as jnp
import numpy as np

INDEX, PREFIX = "model.safetensors.index.json", "model.layers.1.mlp."
EXPERTS, TOP_K, HIDDEN, WIDTH = 4, 2, 32, 64
QWEN3 = {"model_type": "qwen3_moe", "norm_topk_prob": True, "hidden_size": HIDDEN}
QWEN3 |= {"num_experts": EXPERTS, "num_experts_per_tok": TOP_K, "moe_intermediate_size": WIDTH}


def draw(shapes, prefix=PREFIX):
    normal = np.random.default_rng(0).standard_normal
    return {
        prefix + name: (normal(shape, np.float32) / shape[-1] ** 0.5).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }


def qwen3(hidden=HIDDEN, width=WIDTH, experts=EXPERTS):
    """Layer 1 has experts, and layer 0 is dense."""
    mlp = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    shapes = {f"experts.{e}.{name}.weight": x for e in range(experts) for name, x in mlp.items()}
    dense = draw({f"{name}.weight": x for name, x in mlp.items()}, "model.layers.0.mlp.")
    return dense | draw(shapes | {"gate.weight": (experts, hidden)})


def file_of(name):
    """Each expert has a file, and so has the rest of each layer."""
    parts = name.split(".")
    return f"expert-{parts[5]}.safetensors" if "experts" in parts else f"{parts[2]}.safetensors"


def write(folder, config, tensors, file_of=file_of):
    from safetensors.numpy import save_file  # A machine for the GPU tests need not have it.

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    holders = {name: file_of(name) for name in tensors}
    for file in set(holders.values()):
        save_file({name: x for name, x in tensors.items() if holders[name] == file}, folder / file)
    if set(holders.values()) != {"model.safetensors"}:
        (folder / INDEX).write_text(json.dumps({"weight_map": holders}))
    return folder


def dense_mlp(x, ids, weights, gate_up, down):
    gate, up = np.split(np.einsum("th,tkhf->tkf", x, gate_up[ids]), 2, -1)
    return np.einsum("tk,tkf,tkfh->th", weights, gate / (1 + np.exp(-gate)) * up, down[ids])


def softmax_block(x, router, gate_up, down, top_k):
    """The matrices are [..., out, in], as in a checkpoint."""
    router, gate_up, down = (np.float32(each).mT for each in (router, gate_up, down))
    ids = np.argsort(-x @ router)[:, :top_k]
    weights = np.exp(np.take_along_axis(x @ router, ids, 1))
    return dense_mlp(x, ids, weights / weights.sum(1, keepdims=True), gate_up, down)


def qwen3_block(tensors, x):
    router = tensors[PREFIX + "gate.weight"]
    gate, up, down = (
        np.stack([tensors[f"{PREFIX}experts.{e}.{name}_proj.weight"] for e in range(len(router))])
        for name in ("gate", "up", "down")
    )
    return softmax_block(x, router, np.concatenate([gate, up], 1), down, TOP_K)


@contextlib.contextmanager
def hub(root):
    """Serves root/OWNER/NAME as that model. Gives the environment that leads a client there."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, owner, model, *_, name = self.path.split("/")
            exists = (path := root / owner / model / name).is_file()
            content = path.read_bytes() if exists else b""
            self.send_response(200 if exists else 404)
            if not exists:
                kind = "Entry" if path.parent.exists() else "Repo"
                self.send_header("X-Error-Code", kind + "NotFound")
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()
