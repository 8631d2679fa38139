"""A model that our decoder lacks: transformers' own, with our linear layers swapped in."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from llama_wizard import memory
from llama_wizard.checkpoint.claims import CHECK_CONFIG, Claims, is_harmless, leftover_error
from llama_wizard.checkpoint.matrices import StoredMatrix, claim_matrix, is_stored
from llama_wizard.checkpoint.stored import FETCH_AGAIN, FLOAT_FORMATS
from llama_wizard.errors import BadInputError
from llama_wizard.hub import Progress
from llama_wizard.inventory.contents import StoredSchemePolicy, main_stored_scheme
from llama_wizard.inventory.placement import claim_attention_scales
from llama_wizard.providers.reference.fallback.estimate import unquantized_experts_note
from llama_wizard.providers.reference.fallback.linear import QuantizedLinear
from llama_wizard.providers.reference.fallback.sessions import Sessions
from llama_wizard.providers.reference.fallback.skeleton import (
    asking_transformers,
    build_skeleton,
    linear_layers,
    weight_of,
)
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.kernels.cpu.backend import NativeBackend
from llama_wizard.providers.reference.kernels.interface import Backend
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.model.decision import Decision
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import DTYPES, quantize
from llama_wizard.providers.reference.model.weights import Linear
from llama_wizard.schemes import BITS, Scheme

_SCALE_NAMES = ("weight_scale", "weight_scale_inv")
_NOT_TEXT = ("vision", "visual", "audio", "multi_modal", "mtp")  # parts that a causal model's class may leave out


class ForeignModel:
    """Knows the model's parts on construction, and reads weights only in `load`."""

    def __init__(self, checkpoint: Checkpoint, trust_remote_code: bool) -> None:
        self._checkpoint = checkpoint
        vocab_size = checkpoint.spec.vocab_size if checkpoint.adapter and checkpoint.adapter.overlay.origins else None
        self._skeleton = build_skeleton(checkpoint.name, checkpoint.folder, trust_remote_code, vocab_size)
        self.spec = replace(checkpoint.spec, vocab_size=self._skeleton.config.get_text_config().vocab_size)
        self.linears = linear_layers(self._skeleton)
        self.linear_names = [name for name, each in self._skeleton.named_modules() if isinstance(each, torch.nn.Linear)]
        output = self._skeleton.get_output_embeddings()
        self.head = next((name for name, module in self.linears.items() if module is output), None)

        root, config = f"{self._skeleton.base_model_prefix}.", checkpoint.inventory.quantization
        self._claims = claims = Claims(checkpoint.source.tensors)
        self.stored: dict[str, StoredMatrix] = {}  # by transformers' names. It may find others by renaming.
        for name, module in self.linears.items():
            on_disk = next((each for each in (name, name.removeprefix(root)) if is_stored(claims, each)), None)
            if on_disk and (isinstance(module, torch.nn.Linear) or f"{on_disk}.weight" not in claims):
                rows, columns = weight_of(module).shape
                self.stored[name] = claim_matrix(claims, on_disk, rows, columns, config, module.bias is not None)
        # Experts, which transformers gathers into one tensor.
        self._widened = [
            claim_matrix(claims, name.removesuffix(".weight"), *tensor.shape, config)
            for name, tensor in list(claims.unclaimed.items())
            if len(tensor.shape) == 2 and any(name.removesuffix("weight") + scale in claims for scale in _SCALE_NAMES)
        ]
        for name, module in self._skeleton.named_modules():
            if type(module).__name__.endswith("Attention"):  # its cache is never FP8 here
                claim_attention_scales(claims, name, self.spec.attentions[0])
        self.scheme = main_stored_scheme(list(self.stored.values()))
        if checkpoint.adapter:
            checkpoint.adapter.overlay.check_shapes([*self.stored.values(), *self._widened])

    def _other_parameters(self) -> list[Tensor]:
        swapped = {f"{name}.weight" for name in self.linears}
        named = self._skeleton.named_parameters(remove_duplicate=False)
        return list({id(value): value for name, value in named if name not in swapped}.values())

    @property
    def is_mostly_experts(self) -> bool:
        """Whether experts, which stay unquantized with transformers, outweigh the linear layers."""
        experts = sum(value.numel() for value in self._other_parameters() if value.dim() > 2)
        return experts > sum(module.weight.numel() for module in self.linears.values())

    def _scheme_of(self, name: str, decision: Decision) -> Scheme:
        checkpoint, scheme = self._checkpoint, decision.scheme
        policy = StoredSchemePolicy(
            scheme, decision.head, checkpoint.inventory.stored, scheme == self.scheme, checkpoint.adapted
        )
        return policy.scheme_of(self.stored.get(name), decision.head if name == self.head else scheme)

    def weights_bytes(self, decision: Decision) -> int:
        """Whatever is not a linear layer, experts included, is held in the KV cache's format."""
        others = sum(value.numel() for value in self._other_parameters()) * BITS[decision.cache] // 8
        shapes = {name: weight_of(module).shape for name, module in self.linears.items()}
        return others + sum(
            memory.matrix_bytes(n, k, self._scheme_of(name, decision)) for name, (n, k) in shapes.items()
        )

    def _state(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """What transformers is to load. In place of a matrix that we will read, it gets a view of one zero."""
        checkpoint, state = self._checkpoint, {}
        for name, tensor in self._claims.unclaimed.items():
            if is_harmless(name):
                continue
            if tensor.dtype not in (*FLOAT_FORMATS, "I64", "BOOL"):
                raise tensor.refuse("is quantized, in a layer that we can't replace", "Use the original model.")
            state[name] = checkpoint.owned(tensor)
        for matrix in self._widened:
            state[f"{matrix.name}.weight"] = checkpoint.weight(matrix).to(dtype)
        for name, matrix in self.stored.items():
            state[f"{matrix.name}.weight"] = torch.zeros((), dtype=dtype).expand(self.linears[name].weight.shape)
        biases = [matrix.bias for matrix in (*self._widened, *self.stored.values()) if matrix.bias]
        return state | {bias.name: checkpoint.values(bias) for bias in biases}

    def _check_report(self, report: dict[str, Any], warn: Callable[[str], None]) -> None:
        checkpoint = self._checkpoint
        if missing := sorted(report["missing_keys"]):
            raise BadInputError(f"The checkpoint in {self._claims.place} has no tensor {missing[0]}.", FETCH_AGAIN)
        for name, found, expected in sorted(report["mismatched_keys"]):
            raise BadInputError(
                f"In {self._claims.place}, {name} has shape {list(found)}, but the config implies {list(expected)}.",
                CHECK_CONFIG,
            )
        used = {matrix.bias.name for matrix in self.stored.values() if matrix.bias}
        for name in sorted(set(report["unexpected_keys"]) - used):
            if not any(word in name for word in _NOT_TEXT):
                raise leftover_error(self._claims.place, name)
        if set(report["unexpected_keys"]) - used:
            warn(f"Only the text model of {checkpoint.name} is loaded.")

    def _replacement(
        self, name: str, module: Any, scheme: Scheme, backend: Backend, like: Tensor, threads: Executor
    ) -> QuantizedLinear:
        checkpoint = self._checkpoint
        assert isinstance(backend, NativeBackend | TorchBackend)
        bias, input_scale = module.bias, None
        if stored := self.stored.get(name):
            matrix = checkpoint.matrix(stored, scheme, threads)
            bias = stored.bias and checkpoint.values(stored.bias)
            if stored.input_scale and stored.scheme.is_fp8:
                input_scale = float(checkpoint.scales(stored.input_scale))
        else:
            matrix = quantize(weight_of(module), scheme, threads)
        rows, columns = matrix.codes.shape
        ceiling = checkpoint.inventory.quantization.input_ceiling
        layer = Linear(scheme, rows, columns, backend.pack(matrix), None, input_scale, ceiling)
        return QuantizedLinear(layer, bias, backend.multiply, like, is_head=name == self.head)

    def load(
        self,
        decision: Decision,
        backend: Backend,
        limits: Limits,
        threads: Executor,
        warn: Callable[[str], None],
        progress: Progress,
    ) -> Sessions:
        name, format, device = self._checkpoint.name, decision.cache, torch.device(backend.device)
        if self.is_mostly_experts and decision.scheme.is_quantized:
            warn(unquantized_experts_note(name, decision))
        like, config = torch.empty(0, dtype=DTYPES[format], device=device), self._skeleton.config
        if self.head in self.stored:  # a head in the file wins over a config that says it is tied
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        with asking_transformers(name):
            model, report = type(self._skeleton).from_pretrained(
                None,
                config=config,
                state_dict=self._state(like.dtype),
                dtype=like.dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        self._check_report(report, warn)
        task = "Quantizing" if decision.scheme.is_quantized and decision.scheme != self.scheme else "Loading"
        sizes = {module_name: module.weight.nbytes for module_name, module in self.linears.items()}
        done, total = 0, sum(sizes.values())
        for module_name, size in sizes.items():
            progress(task, done, total)
            module = model.get_submodule(module_name)
            scheme = self._scheme_of(module_name, decision)
            model.set_submodule(module_name, self._replacement(module_name, module, scheme, backend, like, threads))
            done += size
        progress(task, done, total)
        with asking_transformers(name):
            return Sessions(model.to(device).eval(), self.spec, limits, format, device)
