"""Reads the rotary embedding's settings, as transformers 4 and 5 write them."""

import math

from llama_wizard.architecture.rope import Llama3Scaling, LongScaling, Rope, YarnScaling
from llama_wizard.checkpoint.values import UnimplementedError, Values
from llama_wizard.errors import BadInputError


def rope_section(config: Values) -> Values:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_context(config: Values) -> int:
    """The longest text that the model is made for, which max_position_embeddings does not always say."""
    context, rope = config.count("max_position_embeddings", 2048), rope_section(config)
    if (chunks := config.section("dual_chunk_attention_config")).written:
        # Qwen2.5-1M. We lack that attention, which is the usual one up to this length.
        return min(context, chunks.count("original_max_position_embeddings"))
    kind, original = _kind(rope), "original_max_position_embeddings"
    if kind == "linear":  # Vicuna's 16k models
        return max(context, config.count("max_sequence_length", context))
    if kind == "yarn" and rope.get("factor") and rope.get(original):  # as Qwen has its users switch it on
        return max(context, int(rope.count(original) * rope.number("factor")))
    return context


def _kind(rope: Values) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


def _yarn(rope: Values, dimensions: int, theta: float, original: int, factor: float) -> Rope:
    def index_that_turns(times: float) -> float:
        return dimensions * math.log(original / (times * 2 * math.pi)) / (2 * math.log(theta))

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if theta == 1:
        raise rope.refuse("rope_theta", "a number above 1 there")
    first, last = index_that_turns(rope.number("beta_fast", 32)), index_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    magnitude = growth(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = growth(rope.number("mscale")) / growth(rope.number("mscale_all_dim"))
    scaling = YarnScaling(max(first, 0), min(last, dimensions - 1))
    return Rope(dimensions, theta, factor, scaling, rope.number("attention_factor", magnitude))


def _long(rope: Values, dimensions: int, theta: float, original: int, factor: float) -> Rope:
    short, long = (rope.numbers(key, dimensions // 2) for key in ("short_factor", "long_factor"))
    magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
    return Rope(dimensions, theta, 1.0, LongScaling(short, long, original), rope.number("attention_factor", magnitude))


def read_rope(config: Values, rope: Values, head_dim: int, theta: float, fraction: float | None = None) -> Rope:
    """`rope` is the config's section for it. Without a `fraction`, the architecture rotates whole heads."""
    share = rope.number("partial_rotary_factor", fraction or config.number("partial_rotary_factor", 1))
    if _kind(rope) == "proportional" and share <= 1 and head_dim % 2 == 0:
        # Gemma 4 spaces its frequencies over the whole head, and stops the lowest ones.
        turning = int(share * head_dim // 2)
        return Rope(head_dim, rope.number("rope_theta", theta), rope.number("factor", 1), turning=turning)
    dimensions = int(head_dim * share)
    if dimensions % 2 or not 0 < dimensions <= head_dim or (fraction is None and share != 1):
        raise BadInputError(
            f"The config.json of {config.source} rotates {dimensions} of a head's {head_dim} dimensions.",
            "That is not valid for its architecture. Check head_dim and partial_rotary_factor.",
        )
    theta, context = rope.number("rope_theta", theta), config.count("max_position_embeddings", 2048)
    original = config.count("original_max_position_embeddings", rope.count("original_max_position_embeddings", context))
    kind = _kind(rope)
    # "dynamic" changes only lengths past the context, which we never run, and "mrope" only the positions of images.
    if kind in ("default", "dynamic", "mrope"):
        return Rope(dimensions, theta)
    if kind == "linear":
        return Rope(dimensions, theta, rope.number("factor"))
    if kind == "llama3":
        scaling = Llama3Scaling(rope.number("low_freq_factor"), rope.number("high_freq_factor"), original)
        return Rope(dimensions, theta, rope.number("factor"), scaling)
    factor = rope.number("factor", context / original)
    if kind in ("longrope", "su") or (kind == "yarn" and rope.get("long_factor")):  # as early Phi-3 files call it
        return _long(rope, dimensions, theta, original, factor)
    if kind == "yarn":
        return _yarn(rope, dimensions, theta, original, factor)
    raise UnimplementedError(f"rope_type {kind!r:.60}")
