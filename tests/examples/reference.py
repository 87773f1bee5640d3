"""Writes what `transformers` makes of a Granite model, in float32. It needs no JAX.

python reference.py RESULT.npz FOLDER [--random]
With --random, it first saves a small random model and a tokenizer in FOLDER.
"""

import sys

import numpy as np
import tokenizers
import torch
import transformers

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "A mixture of experts is a neural network in which each token",
]
NEW_TOKENS = 32


def save_random_model(folder):
    torch.manual_seed(0)
    config = transformers.GraniteMoeConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=16,
        num_experts_per_tok=4,
        attention_multiplier=0.1,
        embedding_multiplier=2.0,
        residual_multiplier=0.7,
        logits_scaling=3.0,
        rope_theta=500.0,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    model = transformers.GraniteMoeForCausalLM(config)
    for parameter in model.parameters():  # Large enough that every part sways the text.
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.25)
    model.to(torch.bfloat16).save_pretrained(folder)

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(f"{folder}/tokenizer.json")


@torch.no_grad()
def main(result, folder, *flags):
    if "--random" in flags:
        save_random_model(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    model.generation_config.eos_token_id = None
    arrays = {}
    for number, prompt in enumerate(PROMPTS):
        tokens = torch.tensor([tokenizer.encode(prompt).ids])
        text = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
        )
        arrays[f"prompt{number}"], arrays[f"answer{number}"] = text[0].split(
            [tokens.shape[1], NEW_TOKENS]
        )
        arrays[f"logits{number}"] = model(text).logits[0]
    perplexity = model(tokens, labels=tokens).loss.exp()  # Of the last prompt.
    np.savez(result, text=prompt, perplexity=perplexity, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
