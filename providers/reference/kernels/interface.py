"""What a device's kernels offer to the loader and the engine."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from llama_wizard.architecture import ModelSpec
from llama_wizard.providers.reference.model.decoder import Weights
from llama_wizard.providers.reference.model.forward import Forward
from llama_wizard.providers.reference.model.kv_cache import KVCache
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.matrix import Matrix
from llama_wizard.schemes import Scheme


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    weights: Weights
    cache: KVCache


class Backend(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def layout(self) -> str | None:
        """Names the packed form, if it is flat bytes that can be cached on disk and mapped."""

    def kernel_name(self, scheme: Scheme) -> str: ...

    def pack(self, matrix: Matrix) -> dict[str, Tensor]: ...

    def compile(self, model: Model, limits: Limits) -> Forward:
        """A forward pass for batches of up to `limits.max_step_tokens` rows."""
