"""The real test models' names, and tiny random models made by transformers."""

import json

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-160m"

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# No size is a multiple of a panel, a vector or a scale block.
SIZES = {
    "vocab_size": 263,
    "hidden_size": 144,
    "intermediate_size": 300,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


_GROUPED = {"num_key_value_heads": 2}
# What each architecture needs beside those, with its own features switched on.
FAMILIES = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 21},
    "qwen2": _GROUPED,
    "qwen3": {**_GROUPED, "head_dim": 40},
    "phi3": {**_GROUPED, "pad_token_id": 1},
    "gemma3_text": {
        **_GROUPED,
        "head_dim": 40,
        "sliding_window": 21,
        "query_pre_attn_scalar": 50,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gpt_neox": {},
    "gptj": {"rotary_dim": 16, "n_inner": 300},
}

_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_LOCAL_EXPERTS = {**_GROUPED, "num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
_DELTA_NET = {
    **_GROUPED,
    "head_dim": 40,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_GEMMA_4 = {
    **FAMILIES["gemma3_text"],
    "global_head_dim": 48,
    "final_logit_softcapping": 3.0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 0.7, "residual_multiplier": 0.6, "attention_multiplier": 0.1}
_MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "llama_4_scaling_beta": 0.4}
# Those with experts, recurrent layers or layers that differ from each other.
RECENT_FAMILIES = {
    "smollm3": {**_GROUPED, "no_rope_layer_interval": 2, "pad_token_id": 1},
    "ministral3": {
        **_GROUPED,
        "head_dim": 40,
        "rope_parameters": {**_MINISTRAL_ROPE, "original_max_position_embeddings": 16},
    },
    "mixtral": _LOCAL_EXPERTS,
    "qwen3_moe": {**_GROUPED, **_EXPERTS, "mlp_only_layers": [0]},
    "qwen3_next": {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 50},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 50},
    "gemma4_text": {
        **_GEMMA_4,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 20,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
    },
    "gemma4_unified_text": _GEMMA_4,
    "gpt_oss": {**_LOCAL_EXPERTS, "head_dim": 40, "sliding_window": 21, "swiglu_limit": 1.0},
    "lfm2": {**_GROUPED, "full_attn_idxs": [1], "block_multiple_of": 44, "conv_bias": True},
    "lfm2_moe": {**_GROUPED, **_EXPERTS, "layer_types": ["full_attention", "conv"], "num_dense_layers": 1},
    "granite": {**_GROUPED, **_GRANITE},
    "granitemoe": {**_LOCAL_EXPERTS, **_GRANITE},
    "granitemoehybrid": {
        **_LOCAL_EXPERTS,
        **_GRANITE,
        "layer_types": ["attention"] * 2,
        "shared_intermediate_size": 50,
        "mamba_n_heads": 4,
    },
}


def save_byte_tokenizer(folder):
    """<s>, </s>, then a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
        "tokenizer_class": "TokenizersBackend",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def disturb(model):
    """Norms start at one and biases at zero, which would hide mistakes. Most decays start too fast to remember."""
    import torch

    with torch.no_grad():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name.endswith("A_log"):
                tensor.uniform_(-4, 0)
            elif tensor.is_floating_point() and (tensor.dim() == 1 or name.endswith("_bias")):
                tensor += 0.2 * torch.randn_like(tensor)
            if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
                tensor *= 0.2  # its scores have no other scale, and would be far sharper than a trained model's


def save_tiny_model(folder, family, dtype="bfloat16", seed=0, shard_size="1GB", **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    extra = (FAMILIES | RECENT_FAMILIES).get(family, {})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**SIZES, **extra, **settings}))
    disturb(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    save_byte_tokenizer(folder)
    return folder


def edit_tensors(folder, changes, filename="model.safetensors"):
    """None removes a tensor."""
    from safetensors.torch import load_file, save_file

    tensors = {**load_file(folder / filename), **changes}
    kept = {name: tensor.contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / filename)


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def save_adapter(source, folder, safe_serialization=True, **settings):
    """A random LoRA adapter for the model in `source`. Returns PEFT's model."""
    import warnings

    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 10, "target_modules": "all-linear", **settings})
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
        model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model.eval()
