"""A tiny random Llama or Mixtral, written with the `gguf` package."""

import json

import gguf
import numpy as np

from support.ggml import FP16_PLACES, random_blocks
from support.models import TEMPLATE

VOCABULARY, WIDTH, HEADS, KV_HEADS, LAYERS = 263, 256, 4, 2, 2
# As in a Q4_K_M file. Every other matrix is in Q4_K.
USUAL_TYPES = {"token_embd": "Q6_K", "attn_v": "Q6_K", "ffn_down": "Q6_K", "ffn_gate_inp": "F32"}
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "block_sparse_moe.gate",
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps": module for name, module in (("gate", "w1"), ("up", "w3"), ("down", "w2"))},
}


def _random(shape, type, seed):
    """Its type, and its data as the writer takes it."""
    kind, generator = gguf.GGMLQuantizationType[type], np.random.default_rng(seed)
    if len(shape) == 1:
        return kind, generator.normal(1, 0.2, shape).astype(np.float32)
    if type not in FP16_PLACES or type in ("Q4_0", "Q8_0", "Q5_0"):
        return kind, gguf.quantize(generator.normal(0, 0.04, shape).astype(np.float32), kind)
    blocks = random_blocks(type, np.prod(shape[:-1]), shape[-1], seed)
    # Their scales are made smaller, until the weights are about as large as the others.
    factor = np.float16(0.04 / gguf.dequantize(blocks, kind).std())
    by_block = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    for place in FP16_PLACES[type]:
        by_block[:, place : place + 2] = (by_block[:, place : place + 2].view(np.float16) * factor).view(np.uint8)
    return kind, blocks.reshape(*shape[:-1], -1)


def random_tensors(types=USUAL_TYPES, others="Q4_K", experts=0):
    """By name, each with its type. `types` goes by the names of modules, such as attn_v."""
    square, narrow = (WIDTH, WIDTH), (WIDTH // HEADS * KV_HEADS, WIDTH)
    layer = {"attn_norm": (WIDTH,), "attn_q": square, "attn_k": narrow, "attn_v": narrow, "attn_output": square}
    layer["ffn_norm"] = (WIDTH,)
    for name in ("ffn_gate", "ffn_up", "ffn_down"):
        layer |= {f"{name}_exps": (experts, *square), "ffn_gate_inp": (experts, WIDTH)} if experts else {name: square}
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    return {
        f"{name}.weight": _random(shape, "F32" if len(shape) == 1 else types.get(name.split(".")[-1], others), seed)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def save_gguf(file, tensors=None, architecture="llama", metadata=(), **writer_options):
    """`metadata` is laid over the usual keys, where `.key` is one of the architecture's. None removes a key."""
    from tokenizers.pre_tokenizers import ByteLevel

    tensors = tensors or random_tensors()
    tokens = ["<s>", "</s>", *sorted(ByteLevel.alphabet()), "ab", "<a>", "<b>", "<c>", "<d>"]
    keys = {
        ".block_count": LAYERS,
        ".context_length": 512,
        ".embedding_length": WIDTH,
        ".feed_forward_length": WIDTH,
        ".attention.head_count": HEADS,
        ".attention.head_count_kv": KV_HEADS,
        ".attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if len(token) > 2 else 1 for token in tokens],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": TEMPLATE,
    }
    if router := tensors.get("blk.0.ffn_gate_inp.weight"):
        keys |= {".expert_count": len(router[1]), ".expert_used_count": 2}
    file.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(file, architecture, **writer_options)
    for key, value in (keys | dict(metadata)).items():
        if value is not None:
            writer.add_key_value(
                architecture + key if key[0] == "." else key, value, gguf.GGUFValueType.get_type(value)
            )
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def save_dequantized(folder, tensors):
    """The same model for transformers, in float32."""
    from safetensors.numpy import save_file

    weights, experts = {}, 0
    for name, (kind, data) in tensors.items():
        *block, module, _ = name.split(".")
        values, prefix = gguf.dequantize(data, kind), f"model.layers.{block[1]}." if block else "model."
        if module in ("attn_q", "attn_k"):  # from neighbours that rotate together to halves that do
            values = values.reshape(-1, WIDTH // HEADS // 2, 2, WIDTH).swapaxes(1, 2).reshape(values.shape)
        if module.endswith("_exps"):
            experts = len(values)
            for expert, each in enumerate(values):
                weights[f"{prefix}block_sparse_moe.experts.{expert}.{_MODULES[module]}.weight"] = each
        else:
            weights[f"{prefix}{_MODULES[module]}.weight"] = values
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "tie_word_embeddings": True}
    if experts:
        config |= {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": 2}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
