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


def save_tiny_model(folder, family, dtype="bfloat16", seed=0, shard_size="1GB", **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    extra = FAMILIES.get(family, {})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**SIZES, **extra, **settings}))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start at one and biases at zero, which would hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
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
