"""Generation options that other servers have and we don't, which their clients send to us too."""

from llama_wizard.server.bodies import IdleValues

# These would change the answer, so they are refused unless they have a value that turns them off.
# An empty string, list or object turns off each one that has any such value.
LACKING: IdleValues = {
    # Samplers of llama.cpp, Ollama, text-generation-webui and TGI
    **dict.fromkeys(("typical_p", "typical", "typ_p", "tfs", "tfs_z", "guidance_scale"), (1,)),
    **dict.fromkeys(("mirostat", "mirostat_mode", "top_a", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("dynatemp_range", "dynamic_temperature", "smoothing_factor", "penalty_alpha"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "n_probs", "watermark"), (0,)),
    **dict.fromkeys(("top_n_sigma", "nsigma"), (0, -1)),
    "encoder_repetition_penalty": (1,),
    "num_beams": (1,),
    "do_sample": (True,),
    # Ways to constrain an answer, other than response_format
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "structured_outputs", "structural_tag"), ("",)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "format"), ("",)),
    **dict.fromkeys(("allowed_token_ids", "banned_tokens", "banned_strings", "logits_processors"), ("",)),
    # Another prompt than the one that we would build
    **dict.fromkeys(("chat_template", "template", "documents", "images", "prompt_embeds", "negative_prompt"), ("",)),
    **dict.fromkeys(("lora", "lora_path", "lora_request", "system", "system_prompt"), ("",)),
    **dict.fromkeys(("add_special_tokens", "skip_special_tokens", "add_bos_token"), (True,)),
    "truncate_prompt_tokens": (0,),
    # Another output
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "ban_eos_token"), (False,)),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_full_text"), (False,)),
    **dict.fromkeys(("prompt_logprobs", "thinking_token_budget"), ()),
}

# These can't change the answer. They need a list because some look like misspellings of our own options,
# and because Triton's routes refuse every field that they don't know.
HARMLESS = frozenset(
    {
        "cache_control",
        "cache_prompt",
        "continuous_usage_stats",
        "keep_alive",
        "prompt_cache_retention",
        "reasoning_format",
        "repeat_last_n",
        "store",
        "stream_options",
        "think",
        "verbosity",
    }
)
