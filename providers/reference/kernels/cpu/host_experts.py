"""One layer's experts on the C kernels, for a model whose other parts run on a card."""

import numpy as np
import torch
from torch import Tensor

from llama_wizard.providers.reference.kernels.cpu.program import Value, run_alone
from llama_wizard.providers.reference.kernels.cpu.recorder import mix
from llama_wizard.providers.reference.model.operations import Experts


class HostExperts:
    """A `Collective`: it takes each token's row followed by the router's scores, and gives the experts' result."""

    def __init__(self, experts: Experts, isa: str, threads: int) -> None:
        self.experts, self._isa, self._threads = experts, isa, threads
        self.width = experts.up.columns
        self._x, self._scores = Value(self.width), Value(experts.spec.count)
        self._step = mix(self._x, self._scores, experts)

    def __call__(self, joined: Tensor) -> Tensor:
        if not len(joined):  # the last layer, in a step that wants no logits
            return joined.new_empty(0, self.width)
        x, scores = map(np.ascontiguousarray, np.hsplit(joined.cpu().numpy(), [self.width]))
        result = run_alone(self._isa, self._threads, self._step, {self._x: x, self._scores: scores})
        return torch.from_numpy(result).to(joined.device)
