"""A checkpoint in any container and any quantization, with its adapter, behind one way of reading it."""

from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llama_wizard.architecture import spec_from
from llama_wizard.architecture.foreign import has_own_code
from llama_wizard.checkpoint import containers
from llama_wizard.checkpoint.gguf_tensors import is_gguf_view
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.checkpoint.quantization import read_quantization
from llama_wizard.checkpoint.stored import StoredTensor
from llama_wizard.inventory.contents import Inventory
from llama_wizard.inventory.placement import StoredModel
from llama_wizard.providers.reference.formats import readers
from llama_wizard.providers.reference.formats.gguf import GgufSource
from llama_wizard.providers.reference.formats.lora import Adapter, OverlaidSource
from llama_wizard.providers.reference.formats.meta import MetaSource
from llama_wizard.providers.reference.formats.sources import Source, in_shape_of, open_files, require_finite
from llama_wizard.providers.reference.model.matrix import Matrix, Quantizer, peak_of, quantize
from llama_wizard.schemes import Scheme


class Checkpoint:
    """Checks every name and shape on construction, before any weight is read."""

    def __init__(
        self,
        name: str,
        folder: Path,
        adapter: Path | None = None,
        trust_remote_code: bool = False,
        config: dict[str, Any] | None = None,
    ) -> None:
        """`config` is the content of config.json, if the caller has read it."""
        self.name, self.folder = name, folder
        self.quantize: Quantizer = quantize  # a loader puts a card's in its place
        self._latest_stack: dict[str, Tensor] = {}
        self.config = config or containers.read_config(folder, name)
        self.spec = spec_from(self.config, name)
        if trust_remote_code and has_own_code(self.config):
            self.spec = replace(self.spec, fallback="trust_remote_code runs the code that it brings")
        quantization = read_quantization(self.config, folder, name)
        self.is_gguf = is_gguf_view(folder)
        if not self.is_gguf and not containers.weight_names(filenames := containers.list_folder(folder)):
            raise containers.no_weights_error(str(folder), filenames)
        self.files = containers.weight_files(folder)
        self.source: Source
        if self.is_gguf:
            self.source = GgufSource(folder)
        elif containers.meta_folder(folder):
            self.source = MetaSource(self.files, self.config)
            self.config = self.source.settled_config()
            self.spec = spec_from(self.config, name)
        else:
            self.source = open_files(self.files)
        if not self.source.tensors:
            raise containers.no_weights_error(str(folder), [])
        self.adapter = Adapter(adapter, self.spec, self.source.tensors) if adapter else None
        if self.adapter:
            overlay = self.adapter.overlay
            self.spec = overlay.spec
            self.config = overlay.model_config(self.config)
            self.source = OverlaidSource(self.source, overlay)
            self.files = [*self.files, *overlay.files]
        self.inventory = Inventory(self.spec, quantization, self.source.tensors)
        if self.adapter and (model := self.inventory.model):
            self.adapter.overlay.check_shapes([*model.matrices, model.head])

    @property
    def model(self) -> StoredModel:
        assert self.inventory.model is not None, "only our own decoder's models have one"
        return self.inventory.model

    @property
    def adapted(self) -> frozenset[str]:
        return self.adapter.overlay.adapted if self.adapter else frozenset()

    def _merged(self, name: str, values: Tensor) -> Tensor:
        return self.adapter.merge(name, values) if self.adapter else values

    def _is_adapted_expert(self, tensor: StoredTensor) -> bool:
        return tensor.index is not None and tensor.name in self.adapted

    def values(self, tensor: StoredTensor) -> Tensor:
        if self._is_adapted_expert(tensor):
            # An adapter changes a stack of experts as a whole, and the loader then asks for each of them in turn.
            if tensor.name not in self._latest_stack:
                self._latest_stack = {tensor.name: self.values(self.source.tensors[tensor.name])}
            return in_shape_of(tensor, self._latest_stack[tensor.name][tensor.index])
        return self._merged(tensor.name, require_finite(self.source.read(tensor), tensor))

    def owned(self, tensor: StoredTensor) -> Tensor:
        """For keeping. A pickle's tensors are mapped, and would change or vanish if its file were overwritten."""
        values = self.values(tensor)
        return values if self.is_gguf or tensor.file.suffix == ".safetensors" else values.clone()

    def mapped(self, tensor: StoredTensor) -> Tensor:
        """For reading a part, and not for keeping: it changes if the file does. It is not checked for NaN."""
        return self._merged(tensor.name, self.source.map(tensor))

    def scales(self, tensor: StoredTensor) -> Tensor:
        """Static scales of activations, as a float32 vector."""
        values = self.values(tensor).flatten().to(torch.float32, copy=True)
        if values.min() <= 0:
            raise tensor.refuse(f"holds {float(values.min()):g}, and a scale must be positive")
        return values

    def weight(self, stored: StoredMatrix) -> Tensor:
        """The matrix as floats, with the adapter merged."""
        if stored.scales:
            values = readers.read_matrix(self.source, stored, self.inventory.quantization).dequantize()
        elif self._is_adapted_expert(stored.weight):
            values = self.values(stored.weight)
        else:
            values = require_finite(self.source.read(stored.weight), stored.weight)
        return self._merged(f"{stored.name}.weight", values)

    def _keeps_codes(self, stored: StoredMatrix, scheme: Scheme) -> bool:
        return scheme.is_quantized and scheme == stored.scheme and f"{stored.name}.weight" not in self.adapted

    def column_order(self, stored: StoredMatrix, scheme: Scheme) -> Tensor | None:
        """The order of the columns in `matrix(stored, scheme)`, if it is not the natural one."""
        return readers.read_column_order(self.source, stored) if self._keeps_codes(stored, scheme) else None

    def matrix(self, stored: StoredMatrix, scheme: Scheme, threads: Executor | None = None) -> Matrix:
        if self._keeps_codes(stored, scheme):
            return readers.read_matrix(self.source, stored, self.inventory.quantization)
        return self.rounded(stored, self.weight(stored), scheme, threads)

    def rounded(self, stored: StoredMatrix, weight: Tensor, scheme: Scheme, threads: Executor | None) -> Matrix:
        """`weight` is all of the stored matrix, or a part."""
        if scheme.format == "fp16" and (peak := peak_of(weight)) > torch.finfo(torch.float16).max:
            raise stored.weight.refuse(f"holds {peak:g}, too large for fp16", "Use `--quantization bf16`.")
        return self.quantize(weight, scheme, threads)
