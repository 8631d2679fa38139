"""What a device's kernels offer to the loader and the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from llama_wizard.architecture import ModelSpec
from llama_wizard.providers.reference.engine.scheduler import Limits
from llama_wizard.providers.reference.model.batch import Batch
from llama_wizard.providers.reference.model.decoder import Weights
from llama_wizard.providers.reference.model.kv_cache import KVCache
from llama_wizard.providers.reference.model.matrix import Matrix
from llama_wizard.schemes import Scheme

Logits = npt.NDArray[np.float32]
# Returns a row of logits for each output row, valid until the next call.
Forward = Callable[[Batch], Logits]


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
