"""Finds each weight that a spec calls for among a GGUF file's tensors, and says what the converter did to it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from llama_wizard import ggml_types
from llama_wizard.architecture import ModelSpec
from llama_wizard.architecture.feed_forward import ExpertsSpec
from llama_wizard.architecture.mixers import AttentionSpec, DeltaNetSpec
from llama_wizard.architecture.parts import MatrixPart, NormPart, Part, VectorPart
from llama_wizard.architecture.spec import LayerSpec
from llama_wizard.checkpoint.gguf_tensors import EACH_EXPERT, Change, GgufTensor, Swap
from llama_wizard.checkpoint.stored import FLOAT_FORMATS
from llama_wizard.errors import BadInputError
from llama_wizard.gguf.settings import ROTARY_TENSORS, USE_ANOTHER_PROGRAM, Settings, missing_tensor

# The converter stores the rows of these architectures' q and k so that neighbours rotate together.
_ADJACENT_PAIRS = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
# It orders these architectures' value heads so that the key heads repeat in turn, where transformers repeats each.
_TILED_VALUE_HEADS = ("qwen35", "qwen35moe")
# Ollama keeps a model's image and audio towers, and its heads for tokens further ahead, in the same file.
_NOT_TEXT = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")

# By role, the spellings of a tensor's name. Those after the first are Ollama's, or another architecture's.
_NORMS = {
    "mixer_input": ("attn_norm.weight",),
    "mixer_result": ("post_attention_norm.weight",),
    "feed_forward_input": ("ffn_norm.weight", "post_attention_norm.weight"),
    "feed_forward_result": ("post_ffw_norm.weight",),
    "mlp_result": ("post_ffw_norm_1.weight",),
    "experts_input": ("pre_ffw_norm_2.weight",),
    "experts_result": ("post_ffw_norm_2.weight",),
    "router_input": ("ffn_gate_inp.scale",),
    "input_result": ("post_norm.weight",),
    "query_norm": ("attn_q_norm.weight",),
    "key_norm": ("attn_k_norm.weight",),
    "state_norm": ("ssm_norm.weight",),
    "final": ("output_norm.weight", "token_embd_norm.weight"),
    "inputs_norm": ("per_layer_proj_norm.weight",),
}
_VECTORS = {
    "sinks": ("attn_sinks.weight", "attn_sinks"),
    "taps": ("ssm_conv1d.weight", "shortconv.conv.weight"),
    "taps_bias": ("shortconv.conv.bias",),
    "decay_log": ("ssm_a",),
    "decay_bias": ("ssm_dt.bias", "ssm_dt"),
    "choice_bias": ("exp_probs_b.bias",),
    "expert_scales": ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
    "output_scale": ("layer_output_scale.weight",),
}
# By role, the spellings of one tensor that holds all the modules of a product, one after another.
_WHOLE_PRODUCTS = {
    "qkv": ("attn_qkv",),
    "output": ("attn_output", "attn_out", "ssm_out", "shortconv.out_proj"),
    "mixer_in": ("attn_qkv_gate",),
    "rates": ("ssm_beta_alpha",),
    "down": ("ffn_down", "ffn_down_shexp"),
    "mlp_gate": ("ffn_gate_inp_shexp",),
    "router": ("ffn_gate_inp",),
    "input_gate": ("inp_gate",),
    "input_projection": ("proj",),
    "inputs": ("per_layer_model_proj",),
}
# Those that are one module in transformers too, and keep its order of rows.
_FUSED_MODULES = {"up": ("ffn_up",), "mixer_in": ("ssm_in", "shortconv.in_proj"), "rates": ("ssm_ba",)}
# And those of each module, where the file keeps them apart.
_MODULES = {
    "qkv": (("attn_q",), ("attn_k",), ("attn_v",)),
    "mixer_in": (("attn_qkv",), ("attn_gate",)),
    "rates": (("ssm_beta",), ("ssm_alpha",)),
    "up": (("ffn_gate", "ffn_gate_shexp"), ("ffn_up", "ffn_up_shexp")),
}


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _split(tensor: GgufTensor, names: list[str], rows: list[int]) -> Iterator[GgufTensor]:
    offset = tensor.offset
    for name, count in zip(names, rows, strict=True):
        size = tensor.size // sum(rows) * count
        yield replace(tensor, name=name, shape=(count, *tensor.shape[1:]), offset=offset, size=size)
        offset += size


class _Mapper:
    """Takes each of the file's tensors once, with its type and shape checked."""

    def __init__(self, settings: Settings, spec: ModelSpec) -> None:
        self._header, self._spec = settings.header, spec
        self._tiles_values = settings.flag("ssm.v_head_reordered", settings.header.architecture in _TILED_VALUE_HEADS)
        self.left = dict(settings.header.tensors)

    def _spelling(self, prefix: str, names: Sequence[str], ending: str = "") -> str:
        """The one that the file has, or else the first, which `take` will refuse as missing."""
        return prefix + next((name for name in names if prefix + name + ending in self.left), names[0])

    def take(self, in_file: str, name: str, shape: tuple[int, ...], is_matrix: bool = False) -> GgufTensor:
        if (tensor := self.left.pop(in_file, None)) is None:
            raise missing_tensor(self._header, in_file)
        if _squeezed(tensor.shape) != _squeezed(shape) or (is_matrix and tensor.shape[-1:] != shape[-1:]):
            raise tensor.refuse(f"has shape {list(tensor.shape)}, but the header implies {list(shape)}")
        if tensor.dtype not in FLOAT_FORMATS and not (is_matrix and ggml_types.BY_NAME[tensor.dtype].scheme):
            fix = "Use another quantization of the model, such as Q4_K_M."
            raise tensor.refuse(f"is {tensor.dtype}, which the bundled engine does not run", fix)
        return GgufTensor(name, tensor.file, tensor.dtype, shape, tensor.offset, tensor.size, name_in_file=in_file)

    def linear(self, in_file: str, name: str, shape: tuple[int, ...], needs_bias: bool = False) -> list[GgufTensor]:
        """A weight, and its bias if there is one."""
        found = [self.take(f"{in_file}.weight", f"{name}.weight", shape, is_matrix=True)]
        if needs_bias or f"{in_file}.bias" in self.left:
            found.append(self.take(f"{in_file}.bias", f"{name}.bias", shape[:-1]))
        return found

    def _product(self, block: str, prefix: str, part: MatrixPart) -> list[list[GgufTensor]]:
        """The tensors of each module."""
        names, rows = [prefix + module.name for module in part.modules], [module.rows for module in part.modules]
        is_one_module = len(names) == 1 and part.role in _FUSED_MODULES
        wholes = _FUSED_MODULES[part.role] if is_one_module else _WHOLE_PRODUCTS.get(part.role, ())
        has_whole = any(f"{block}{name}.weight" in self.left for name in wholes)
        if part.role in _MODULES and not is_one_module and not has_whole:
            return [
                self.linear(self._spelling(block, spellings, ".weight"), name, (count, part.columns), part.has_bias)
                for spellings, name, count in zip(_MODULES[part.role], names, rows, strict=False)
            ]
        tensors = self.linear(self._spelling(block, wholes, ".weight"), "", (part.rows, part.columns), part.has_bias)
        pieces = [_split(tensor, [name + tensor.name for name in names], rows) for tensor in tensors]
        return [list(module) for module in zip(*pieces, strict=True)]

    def _value_heads(self, layer: LayerSpec | None, role: str, module: int = 0) -> Swap | None:
        """The order of the rows or columns that belong to DeltaNet's value heads."""
        mixer = layer and layer.mixer
        if not isinstance(mixer, DeltaNetSpec) or not self._tiles_values:
            return None
        if mixer.fuses_rates or mixer.value_heads == mixer.key_heads:  # Qwen3-Next's are never reordered
            return None
        heads = Swap(mixer.value_heads // mixer.key_heads, mixer.key_heads)
        if role in ("rates", "decay_log", "decay_bias"):
            return heads
        if role == "taps" or (role, module) == ("mixer_in", 0):  # q and k come first
            return replace(heads, size=mixer.value_dim, start=mixer.channels - mixer.value_width)
        return replace(heads, size=mixer.value_dim) if role in ("mixer_in", "output") else None

    def _reordered(self, tensor: GgufTensor, layer: LayerSpec | None, role: str, module: int) -> GgufTensor:
        if layer and isinstance(attention := layer.mixer, AttentionSpec) and role == "qkv":
            if attention.qkv_by_head:
                return replace(tensor, row_swap=Swap(3, attention.heads, attention.head_dim))
            if self._header.architecture in _ADJACENT_PAIRS and module < 2:
                return replace(tensor, row_swap=Swap(attention.head_dim // 2, 2))
        if role == "output":
            return replace(tensor, column_swap=self._value_heads(layer, role)) if len(tensor.shape) == 2 else tensor
        return replace(tensor, row_swap=self._value_heads(layer, role, module))

    def _norm(self, block: str, prefix: str, part: NormPart) -> Iterator[GgufTensor]:
        in_file = self._spelling(block, _NORMS[part.role])
        weight = self.take(in_file, prefix + part.tensor, (part.width,))
        from_zero = self._spec.norms_from_zero if part.from_zero is None else part.from_zero
        yield replace(weight, change="plus_one") if from_zero else weight
        if self._spec.norm == "layer":
            bias_in_file, bias = (f"{name.removesuffix('weight')}bias" for name in (in_file, weight.name))
            yield self.take(bias_in_file, bias, (part.width,))

    def _vector(self, block: str, prefix: str, part: VectorPart, layer: LayerSpec | None) -> GgufTensor:
        tensor = self.take(self._spelling(block, _VECTORS[part.role]), prefix + part.tensor, part.shape)
        change: Change | None = "negative_exp" if part.role == "decay_log" else None
        return replace(tensor, row_swap=self._value_heads(layer, part.role), change=change)

    def experts(self, block: str, prefix: str, experts: ExpertsSpec) -> Iterator[GgufTensor]:
        count, width, hidden = experts.count, experts.width, self._spec.hidden_size
        gate, up, down = experts.each
        stacks = {"ffn_gate_exps": (gate, width, hidden), "ffn_up_exps": (up, width, hidden)}
        # In gpt-oss the two halves may alternate, and nothing in a file says whether they do.
        if f"{block}ffn_gate_up_exps.weight" in self.left and not experts.fused_interleaved:
            stacks, down = {"ffn_gate_up_exps": ("gate_up_proj", 2 * width, hidden)}, "down_proj"
        for in_file, (module, rows, columns) in (stacks | {"ffn_down_exps": (down, hidden, width)}).items():
            name = f"{prefix}{experts.module}.{EACH_EXPERT}.{module}"
            yield from self.linear(block + in_file, name, (count, rows, columns), experts.has_bias)

    def parts(self, block: str, prefix: str, parts: list[Part], layer: LayerSpec | None) -> Iterator[GgufTensor]:
        """All but the experts. `block` starts their names in the file, and `prefix` those in transformers."""
        for part in parts:
            if isinstance(part, MatrixPart):
                for module, tensors in enumerate(self._product(block, prefix, part)):
                    yield from (self._reordered(tensor, layer, part.role, module) for tensor in tensors)
            elif isinstance(part, NormPart):
                yield from self._norm(block, prefix, part)
            elif isinstance(part, VectorPart):
                yield self._vector(block, prefix, part, layer)


def _unused_prefixes(settings: Settings, spec: ModelSpec) -> tuple[str, ...]:
    ahead = [f"blk.{block}." for block in range(len(spec.layers), settings.blocks)]
    sharing = [
        f"blk.{index}.{name}."
        for index, layer in enumerate(spec.layers)
        if isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_source is not None
        for name in ("attn_k", "attn_v", "attn_k_norm")
    ]
    return (*_NOT_TEXT, *ROTARY_TENSORS, *ahead, *sharing)


def map_tensors(settings: Settings, spec: ModelSpec) -> list[GgufTensor]:
    """Refuses a file that lacks a tensor, or has one that the model has no place for."""
    mapper, names = _Mapper(settings, spec), spec.names
    root, vocabulary = names.roots[0], spec.vocab_size
    tables = {"token_embd": (names.embedding, spec.hidden_size)}
    if spec.layer_inputs_width:
        tables["per_layer_token_embd"] = (names.layer_embedding, spec.layer_inputs_width)
    tensors = [
        mapper.take(f"{in_file}.weight", f"{root}{name}.weight", (vocabulary, width), is_matrix=True)
        for in_file, (name, width) in tables.items()
    ]
    if not spec.tied_head:
        tensors += mapper.linear("output", names.heads[0], (vocabulary, spec.hidden_size))
    tensors += mapper.parts("", root, spec.outer_parts, None)
    for index, layer in enumerate(spec.layers):
        block, prefix = f"blk.{index}.", f"{root}{names.layer}.{index}."
        tensors += mapper.parts(block, prefix, spec.layer_parts[index], layer)
        if layer.experts:
            tensors += mapper.experts(block, prefix, layer.experts)
    unused = _unused_prefixes(settings, spec)
    if left_over := next((tensor for name, tensor in mapper.left.items() if not name.startswith(unused)), None):
        raise BadInputError(
            f"{left_over.file} holds {left_over.name}, which our {spec.family} has no place for.",
            f"Ignoring it could give wrong answers. {USE_ANOTHER_PROGRAM}",
        )
    return tensors
