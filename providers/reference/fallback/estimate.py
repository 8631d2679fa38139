"""The weights of a model that transformers runs, sorted by how they will be held, without asking transformers."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from llama_wizard import footprint, memory
from llama_wizard.architecture.parts import ExpertsPart
from llama_wizard.checkpoint.claims import is_harmless
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, StoredTensor
from llama_wizard.errors import BadInputError
from llama_wizard.inventory.contents import Inventory
from llama_wizard.providers.reference.model.decision import Decision
from llama_wizard.schemes import BITS, Scheme

_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.")
_POSITIONS = re.compile(r"(wpe|positions?(_embed\w*)?)\.weight$")  # a table, though it has the shape of a linear layer
_EXPERTS = re.compile(r"\.experts\.")
_BESIDE_CODES = re.compile(r"(scales?|scale_inv|zeros|zero_point|g_idx|weight_shape)$")


@dataclass(frozen=True)
class ForeignWeights:
    """Counts of parameters, the head aside. Our layers replace the linear ones, and transformers holds the rest."""

    inventory: Inventory
    quantized: int = 0  # linear layers that are stored quantized
    plain: int = 0  # the other linear layers
    experts: int = 0
    others: int = 0  # such as embeddings and norms
    head: int = 0  # 0 if it is tied to the embedding

    @property
    def parameters(self) -> int:
        return self.quantized + self.plain + self.experts + self.others + self.head

    @property
    def is_mostly_experts(self) -> bool:
        spec = self.inventory.spec
        return self.experts > self.quantized + self.plain + spec.vocab_size * spec.hidden_size

    def held_bytes(self, decision: Decision) -> int:
        spec, policy = self.inventory.spec, self.inventory.policy(decision.scheme, decision.head)

        def size(count: int, scheme: Scheme) -> int:
            return memory.matrix_bytes(memory.ceil_div(count, spec.hidden_size), spec.hidden_size, scheme)

        return (
            size(self.quantized, decision.scheme)
            + size(self.plain, policy.scheme_of(None, decision.scheme))
            + size(spec.vocab_size * spec.hidden_size, policy.scheme_of(None, decision.head))
            + (self.experts + self.others) * BITS[decision.cache] // 8
        )

    def require_loadable(self, name: str) -> None:
        """Experts are widened for transformers, which we can do only from 8-bit codes."""
        scheme = self.inventory.scheme
        if self.experts and scheme and BITS[scheme.format] < 8:
            raise BadInputError(
                f"{name} runs through transformers, which can't be given experts that are stored in {scheme}.",
                "Use the original model, or an FP8 copy.",
            )


def _is_experts(tensor: StoredTensor) -> bool:
    """One expert's matrix, or a stack of them. A convolution's weight has three dimensions too."""
    if _EXPERTS.search(tensor.name):
        return len(tensor.shape) >= 2
    return len(tensor.shape) == 3 and "conv" not in tensor.name


def _from_tensors(inventory: Inventory) -> Counter[str]:
    counts: Counter[str] = Counter()
    code_bits = BITS[inventory.scheme.format] if inventory.scheme else 8
    for name, tensor in inventory.tensors.items():
        if is_harmless(name) or _BESIDE_CODES.search(name):
            continue
        is_plain = tensor.dtype in FLOAT_FORMATS
        if _HEAD.search(name):
            kind = "head"
        elif _is_experts(tensor):
            kind = "experts"
        elif len(tensor.shape) != 2 or inventory.spec.vocab_size == tensor.shape[0] or _POSITIONS.search(name):
            kind = "others"
        else:
            kind = "plain" if is_plain else "quantized"
        counts[kind] += math.prod(tensor.shape) if is_plain else tensor.size * 8 // code_bits
    return counts


def _from_spec(inventory: Inventory) -> Counter[str]:
    spec, linear = inventory.spec, "quantized" if inventory.scheme else "plain"
    counts = Counter(others=footprint.embedding_parameters(spec), head=spec.vocab_size * spec.hidden_size)
    for _, part in spec.products:
        counts["experts" if isinstance(part, ExpertsPart) else linear] += footprint.part_parameters(part)
    return counts


def count_weights(inventory: Inventory) -> ForeignWeights:
    """By the tensors' names and shapes, or failing those by the sizes that were guessed from the config."""
    return ForeignWeights(inventory, **(_from_tensors if inventory.tensors else _from_spec)(inventory))


def unquantized_experts_note(name: str, decision: Decision) -> str:
    return f"Most of {name} is experts, which transformers holds in {decision.cache} whatever the quantization."
