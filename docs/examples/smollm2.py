"""Answer a question with the published SmolLM2 weights, a Llama model, set into nnx layers.

    pip install huggingface_hub tokenizers
    python docs/examples/smollm2.py "Why do lighthouses flash?"

The first run downloads the model (270 MB). It is by Hugging Face, under the Apache 2.0 licence.
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import deserialize
from tokenizers import Tokenizer

import nnx

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, CONTEXT, WIDTH, HIDDEN, BLOCKS = 49152, 8192, 576, 1536, 30
CHAT, END = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", 2
BLOCK_NAMES = {
    "0.0": "input_layernorm",
    "0.1.query": "self_attn.q_proj",
    "0.1.key": "self_attn.k_proj",
    "0.1.value": "self_attn.v_proj",
    "0.1.output": "self_attn.o_proj",
    "1.0": "post_attention_layernorm",
    "1.1.0.0": "mlp.gate_proj",
    "1.1.1": "mlp.up_proj",
    "1.2": "mlp.down_proj",
}


def from_bfloat16(tensor):
    """NumPy has no bfloat16, which is the upper half of a float32."""
    bits = np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16
    return bits.view(np.float32).reshape(tensor["shape"])


def published_weights():
    """The checkpoint under nnx's names. It stores a dense weight as (units, inputs)."""
    tensors = deserialize(Path(hf_hub_download(REPOSITORY, "model.safetensors")).read_bytes())
    stored = {name.removeprefix("model."): from_bfloat16(tensor) for name, tensor in tensors}
    weights = {"0.weight": stored["embed_tokens.weight"], "2.weight": stored["norm.weight"]}
    for i in range(BLOCKS):
        for ours, theirs in BLOCK_NAMES.items():
            weights[f"1.{i}.{ours}.weight"] = stored[f"layers.{i}.{theirs}.weight"].T
    return weights


def load():
    """The model and its tokenizer."""
    plain = {"bias": False, "init": "zeros"}
    attention = nnx.MultiHeadAttention(
        9, causal=True, key_heads=3, rotary=True, rotary_base=100_000, **plain
    )
    expand = nnx.Dense(HIDDEN, **plain)
    gated = nnx.Parallel([[expand, nnx.SiLU()], expand], "multiply")
    block = [
        nnx.Residual([nnx.RMSNorm(), attention]),
        nnx.Residual([nnx.RMSNorm(), gated, nnx.Dense(WIDTH, **plain)]),
    ]
    layers = [
        nnx.Embedding(VOCABULARY, WIDTH, init="zeros"),
        [block] * BLOCKS,
        nnx.RMSNorm(),
        nnx.Dense(VOCABULARY, bias=False, tied_to="0.weight"),
    ]
    model = nnx.Model(layers, input_shape=(1,))
    model.set_weights(published_weights())
    return model, Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=60)
    parser.add_argument("--temperature", type=float, default=0.0)
    options = parser.parse_args()
    model, tokenizer = load()
    prompt = tokenizer.encode(CHAT.format(options.question)).ids
    ids = model.generate(
        prompt, options.tokens, temperature=options.temperature, top_k=40, stop=END, context=CONTEXT
    )
    print(tokenizer.decode(ids.tolist()))
