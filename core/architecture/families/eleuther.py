"""GPT-NeoX and GPT-J: layer norms, an MLP without a gate, and both branches side by side."""

from dataclasses import replace

from llama_wizard.architecture.families.common import layer_count, read_activation, read_model, with_attention_bias
from llama_wizard.architecture.feed_forward import MlpSpec
from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.rope import Rope
from llama_wizard.architecture.rotary import read_rope, rope_section
from llama_wizard.architecture.spec import LayerNorms, LayerSpec, ModelSpec, TensorNames
from llama_wizard.checkpoint.values import Values


def _heads(config: Values) -> tuple[int, int]:
    """Their count and size. These architectures have no grouped queries."""
    heads = config.count("num_attention_heads")
    return heads, config.count("hidden_size") // heads


def gpt_neox(config: Values) -> ModelSpec:
    heads, head_dim = _heads(config)
    theta, share = config.number("rotary_emb_base", 1e4), config.number("rotary_pct", 0.25)
    attention = AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        rope=read_rope(config, rope_section(config), head_dim, theta, share),
        module="attention",
        qkv=("query_key_value",),
        output="dense",
        qkv_by_head=True,
    )
    layer = LayerSpec(
        mixer=with_attention_bias(attention, config, default=True),
        mlp=MlpSpec(
            width=config.count("intermediate_size"),
            activation=read_activation(config, default="gelu"),
            gated=False,
            has_bias=True,
            up=("dense_h_to_4h",),
            down="dense_4h_to_h",
        ),
        parallel_residual=config.flag("use_parallel_residual", True),
    )
    return replace(
        read_model(config, "GPTNeoX", [layer] * layer_count(config)),
        names=TensorNames(
            heads=("embed_out", "lm_head"), roots=("gpt_neox.", ""), embedding="embed_in", final_norm="final_layer_norm"
        ),
        norm="layer",
        norm_epsilon=config.number("layer_norm_eps", 1e-5),
        needs_fp16_keys=True,
    )


def gptj(config: Values) -> ModelSpec:
    hidden = config.count("n_embd")
    config = config.over(
        hidden_size=hidden,
        intermediate_size=config.count("n_inner", 4 * hidden),
        num_hidden_layers=config.count("n_layer"),
        num_attention_heads=config.count("n_head"),
        max_position_embeddings=config.count("n_positions", 2048),
    )
    heads, head_dim = _heads(config)
    if (rotated := config.count("rotary_dim", 64)) % 2 or rotated > head_dim:
        raise config.refuse("rotary_dim", f"an even number up to {head_dim} there")
    layer = LayerSpec(
        mixer=AttentionSpec(
            heads=heads,
            kv_heads=heads,
            head_dim=head_dim,
            rope=Rope(rotated, 1e4),
            module="attn",
            output="out_proj",
            adjacent_pairs=True,
        ),
        mlp=MlpSpec(
            width=config.count("intermediate_size"),
            activation=read_activation(config, "activation_function", "gelu_new"),
            gated=False,
            has_bias=True,
            up=("fc_in",),
            down="fc_out",
        ),
        norms=LayerNorms(mixer_input="ln_1", feed_forward_input="ln_1"),
        parallel_residual=True,
    )
    return replace(
        read_model(config, "GPTJ", [layer] * layer_count(config)),
        names=TensorNames(roots=("transformer.", ""), embedding="wte", final_norm="ln_f", layer="h"),
        norm="layer",
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        head_bias=True,
    )
