"""Lays an adapter's tensors over a model's, from headers alone: what it changes, resizes and adds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_wizard.architecture import ModelSpec
from llama_wizard.checkpoint.adapter import adapter_file, is_saved_whole, read_adapter_config, trained_tokens
from llama_wizard.checkpoint.claims import is_harmless
from llama_wizard.checkpoint.containers import ADAPTER_CONFIG_FILE
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.checkpoint.stored import FLOAT_FORMATS, TYPES, StoredTensor, by_name, read_header
from llama_wizard.errors import BadInputError
from llama_wizard.inventory.adapter_experts import ExpertFactors
from llama_wizard.inventory.adapter_parts import (
    HEAD,
    PEFT_PREFIX,
    WRONG_BASE,
    Change,
    Part,
    Role,
    canonical,
    parse_name,
)

_ONLY_FOR_TRAINING = re.compile(r"\.(lora_velora_|lora_monteclora_|trainable_tokens_original|tied_adapter\.)|^score\.")
_NOT_TEXT = re.compile(r"\w*(vision|visual|audio|multi_modal|connector)")
_EMBEDDING = re.compile(r"(decoder\.)?(embed_tokens|embed_in|wte|(word_|tok_)?embeddings?)")
_CONV1D_FAMILIES = ("gpt2", "openai-gpt")  # their matrices are stored as [inputs, outputs]
_MOST_UNSAVED_ROWS = 2**16
_SAVE_AGAIN = "Save the adapter again."


def _with_shape(tensor: StoredTensor, name: str, shape: tuple[int, ...]) -> StoredTensor:
    return replace(tensor, name=name, shape=shape, size=math.prod(shape) * TYPES[tensor.dtype][0])


class Overlay:
    """A model with an adapter over it. `spec` and `tensors` take the place of the model's own.

    Read a tensor named in `adapted` only through `Checkpoint`: its header may describe bytes that are in no file.
    """

    def __init__(
        self, folder: Path, saved: dict[str, StoredTensor], spec: ModelSpec, tensors: dict[str, StoredTensor]
    ) -> None:
        """`saved` holds the adapter's tensors, and `tensors` the model's."""
        self.folder = folder
        self.config = read_adapter_config(folder)
        self.files = [folder / ADAPTER_CONFIG_FILE, adapter_file(folder)]
        self.spec = spec
        self.tensors = dict(tensors)
        self.changes: dict[str, Change] = {}  # by the model's name for the parameter
        self.origins: dict[str, StoredTensor] = {}  # what each resized or untied table starts from
        self.new_biases: set[str] = set()  # these start from zero
        self.unties_head = False
        self.left_out: list[str] = []  # changes to parts that text never passes through, and that we can't merge
        if not saved:
            raise BadInputError(f"{self.files[1]} holds no tensors.", _SAVE_AGAIN)

        self._modules = {canonical(module): module for name in tensors if (module := name.rpartition(".")[0])}
        self._embedding = next((module for key, module in self._modules.items() if _EMBEDDING.fullmatch(key)), None)
        is_tied = spec.tied_head or HEAD not in self._modules
        self._head = self._modules.setdefault(HEAD, spec.names.heads[0])
        self._match(saved.values())
        self._add_biases()
        if self._embedding and not {f"{self._embedding}.weight", f"{self._head}.weight"}.isdisjoint(self.changes):
            if is_tied:
                self._untie()
            self._resize()

    @property
    def adapted(self) -> frozenset[str]:
        """The names of the parameters that differ from those in the model's files."""
        return frozenset((*self.changes, *self.origins))

    def model_config(self, written: dict[str, Any]) -> dict[str, Any]:
        """The content of the model's config.json, with the adapter's vocabulary."""
        if not self.origins:
            return written
        size = {"vocab_size": self.spec.vocab_size}
        if isinstance(text := written.get("text_config"), dict):
            return written | (size if "vocab_size" in written else {}) | {"text_config": text | size}
        return written | size

    def _match(self, saved: Iterable[StoredTensor]) -> None:
        changes: dict[str, Change] = defaultdict(dict)
        interleaved = any(layer.experts and layer.experts.fused_interleaved for layer in self.spec.layers)
        experts = ExpertFactors(self.config, self._modules, self.tensors, interleaved)
        for tensor in saved:
            name = tensor.name.removeprefix(PEFT_PREFIX)
            if is_harmless(name) or _ONLY_FOR_TRAINING.search(name):
                continue
            module, parameter, role = parse_name(name)
            if name == f"{module}.{parameter}" and is_saved_whole(self.config, module):
                role = "copy"
            if module.endswith(".experts") and role in ("A", "B"):
                for target, part in experts.split(tensor, module, role):
                    changes[target][role] = part
            elif (ours := self._modules.get(canonical(module))) and tensor.dtype in FLOAT_FORMATS:
                changes[f"{ours}.{parameter}"][role] = Part(tensor, module)
            elif _NOT_TEXT.match(canonical(module)):
                self.left_out.append(name)
            else:
                raise tensor.refuse("has no place in the model", WRONG_BASE)
        self.changes = dict(changes)

    def _add_biases(self) -> None:
        for name, change in list(self.changes.items()):
            bias = f"{name.rpartition('.')[0]}.bias"
            if "B_bias" in change and name not in self.tensors:
                offset = change["B_bias"].tensor
                self.tensors[name] = _with_shape(offset, name, offset.shape)
                self.new_biases.add(name)
            elif "ia3" in change and bias in self.tensors and scales_outputs(change["ia3"].tensor):
                self.changes.setdefault(bias, {})["ia3"] = change["ia3"]

    def _untie(self) -> None:
        """In PEFT, a tied embedding and head share their base weight and trained tokens, but no other change."""
        embedding, head = f"{self._embedding}.weight", f"{self._head}.weight"
        self.unties_head = True
        if head not in self.tensors:
            self.origins[head] = self.tensors[embedding]
            self.tensors[head] = replace(self.tensors[embedding], name=head)
        shared: list[tuple[str, str, Role]] = [
            (embedding, head, "base"),
            (head, embedding, "base"),
            (embedding, head, "tokens"),
        ]
        for source, target, role in shared:
            if part := self.changes.get(source, {}).get(role):
                self.changes.setdefault(target, {}).setdefault(role, part)

    def _vocabulary_size(self) -> int:
        embedding, head = (self.changes.get(f"{module}.weight", {}) for module in (self._embedding, self._head))
        for part in (change.get(role) for role in ("copy", "base") for change in (embedding, head)):
            if part and part.tensor.shape and part.tensor.shape[0]:
                return part.tensor.shape[0]
        # With `save_embedding_layers=False`, only the size of a change shows that the tables had grown.
        sizes = [self.spec.vocab_size]
        if "embedding_A" in embedding:
            sizes += embedding["embedding_A"].tensor.shape[1:]
        if "B" in head:
            sizes += head["B"].tensor.shape[:1]
        for change in (embedding, head):
            if "tokens" in change:
                sizes.append(max(trained_tokens(self.config, change["tokens"].module)) + 1)
        return min(max(sizes), self.spec.vocab_size + _MOST_UNSAVED_ROWS)

    def _resize(self) -> None:
        if (size := self._vocabulary_size()) == self.spec.vocab_size:
            return
        for name in (f"{self._embedding}.weight", f"{self._head}.weight", f"{self._head}.bias"):
            tensor = self.tensors.get(name)
            if name in self.new_biases or (tensor is None and name.endswith(".bias")):
                continue
            if tensor is None or tensor.dtype not in FLOAT_FORMATS:
                raise BadInputError(
                    f"The adapter in {self.folder} changes the size of the vocabulary, but {name} is quantized.",
                    "Use the original model.",
                )
            self.origins.setdefault(name, tensor)
            self.tensors[name] = _with_shape(tensor, name, (size, *tensor.shape[1:]))
        self.spec = replace(self.spec, vocab_size=size)

    def is_transposed(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the model holds this matrix as [inputs, outputs]."""
        change = self.changes[name]
        if "embedding_A" in change:
            return True
        if "A" in change and (cut := change["A"].cut):
            return cut.is_transposed
        # PEFT corrects fan_in_fan_out for each layer in turn, so the saved value may be right only for the head.
        has_conv1d = self.spec.family in _CONV1D_FAMILIES or self.config.flag("fan_in_fan_out", False)
        fits = "B" not in change or change["B"].tensor.shape[:1] == shape[1:]
        return bool(self.spec.fallback) and has_conv1d and fits and name != f"{self._head}.weight"

    def check_shapes(self, matrices: Iterable[StoredMatrix]) -> None:
        """`matrices` give the shapes of weights that are stored packed."""
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        for matrix in matrices:
            if matrix.scales:  # a quantized stack of experts can't be replaced as a whole
                shapes.pop(matrix.weight.name, None)
            shapes[f"{matrix.name}.weight"] = (matrix.rows, matrix.columns)
        for name in list(self.changes):
            try:
                self._check(name, shapes.get(name))
            except BadInputError:
                if not _NOT_TEXT.match(canonical(name)):
                    raise
                self.left_out.append(name)
                del self.changes[name]

    def _check(self, name: str, shape: tuple[int, ...] | None) -> None:
        change = self.changes[name]
        if shape is None:
            raise next(iter(change.values())).tensor.refuse("has no place in the model", WRONG_BASE)
        expected: dict[Role, tuple[int, ...]] = {"base": shape, "copy": shape, "B_bias": shape}
        if "B_bias" in change and "A" not in self.changes.get(f"{name.removesuffix('bias')}weight", {}):
            raise change["B_bias"].tensor.refuse("has no lora_A beside it", _SAVE_AGAIN)
        if part := change.get("tokens"):
            tokens = trained_tokens(self.config, part.module)
            if max(tokens) >= shape[0]:
                raise part.tensor.refuse(f"trains token {max(tokens)}, but the model has {shape[0]}", WRONG_BASE)
            expected["tokens"] = (len(tokens), *shape[1:])
        if part := change.get("ia3"):
            sizes = shape[::-1] if self.is_transposed(name, shape) else shape
            expected["ia3"] = (sizes[0], 1) if scales_outputs(part.tensor) else (1, sizes[-1])
        if factors := [part.tensor for role, part in change.items() if role not in expected]:
            expected |= self._factor_shapes(name, shape, factors[0])
        for role, part in change.items():
            if part.tensor.shape != expected[role]:
                fault = f"has shape {list(part.tensor.shape)}, but the model implies {list(expected[role])}"
                raise part.tensor.refuse(fault, WRONG_BASE)

    def _factor_shapes(self, name: str, shape: tuple[int, ...], first: StoredTensor) -> dict[Role, tuple[int, ...]]:
        change = self.changes[name]
        factor = change.get("A") or change.get("embedding_A")
        if factor is None or "B" not in change:
            raise first.refuse(f"has no lora_{'B' if factor else 'A'} beside it", _SAVE_AGAIN)
        dimensions = 3 if factor.cut and len(shape) == 3 else 2  # a stack of experts has a factor for each
        if len(shape) != dimensions or len(factor.tensor.shape) != dimensions or not factor.tensor.shape[-2]:
            raise factor.tensor.refuse("has no place in the model", WRONG_BASE)
        if self.config.flag("use_dora", False) and "magnitude" not in change:
            raise factor.tensor.refuse("has no lora_magnitude_vector beside it", _SAVE_AGAIN)
        stack, rank = shape[:-2], factor.tensor.shape[-2]
        outputs, inputs = (shape[-1], shape[-2]) if self.is_transposed(name, shape) else shape[-2:]
        return {
            "A": (*stack, rank, inputs),
            "embedding_A": (rank, inputs),
            "B": (*stack, outputs, rank),
            "magnitude": (outputs,),
        }


def scales_outputs(ia3: StoredTensor) -> bool:
    """IA3 stores a column to scale a layer's outputs, and a row to scale its inputs."""
    return ia3.shape[1:] == (1,)


def read_overlay(folder: Path, spec: ModelSpec, tensors: dict[str, StoredTensor]) -> Overlay | None:
    """Without torch. None for an adapter_model.bin, which only torch can open."""
    file = adapter_file(folder)
    return Overlay(folder, by_name(read_header(file)), spec, tensors) if file.suffix == ".safetensors" else None
