"""How far each engine's predictions are from those of transformers in float32."""

import hashlib
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.engines import libraries
from benchmarks.engines.base import Setup
from benchmarks.names import Contender
from benchmarks.processes import say
from benchmarks.workspace import LLAMA_CPP_PYTHON_VERSION, slug
from llama_wizard.gguf.view import view_of
from llama_wizard.providers.reference.loading.load import LoadedModel, Settings, load_model
from llama_wizard.providers.reference.model.batch import Batch, Span
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.schemes import DEFAULT_INT4, DEFAULT_INT8, Scheme

TOKENS = 1024
SCHEMES = {"fp8": Scheme("e4m3"), "int8": DEFAULT_INT8, "int4": DEFAULT_INT4}


def load_ours(setup: Setup, weights: str, limits: Limits) -> LoadedModel:
    """Weights that are not one of our schemes come from the peers' GGUF file."""
    settings = Settings(limits=limits, scheme=SCHEMES.get(weights), device="cpu", threads=setup.threads)
    with patch.dict(os.environ, LLAMA_WIZARD_HOME=str(setup.workspace.home)):
        if weights in SCHEMES:
            return load_model(setup.model, setup.folder, settings, say)
        file = setup.workspace.gguf(setup.model, weights)
        return load_model(str(file), view_of(file), settings, say)


def _our_logits(setup: Setup, weights: str, tokens: list[int]) -> Tensor:
    limits = Limits(len(tokens), 1, len(tokens))
    loaded = load_ours(setup, weights, limits)
    return torch.tensor(loaded.forward(Batch([Span(tokens, 0, list(range(limits.blocks)), len(tokens))])))


def _peer_logits(
    setup: Setup, weights: str, tokens: list[int], start: Callable[[], AbstractContextManager[libraries.Worker]]
) -> Tensor:
    """Kept on disk, since they are slow to compute and no change of ours affects them."""
    inputs = (str(setup.folder), tokens, LLAMA_CPP_PYTHON_VERSION, torch.__version__)
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    file = setup.workspace.root / "logits" / f"{slug(setup.model)}-{weights}-{digest}.npy"
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        partial = file.with_suffix(".partial.npy")
        with start() as worker:
            worker.save_logits(tokens, partial)
        partial.replace(file)
    return torch.from_numpy(np.load(file))


def _logits(setup: Setup, family: str, weights: str, tokens: list[int]) -> Tensor:
    if family == "ours":
        return _our_logits(setup, weights, tokens)
    if family == "llama.cpp":
        return _peer_logits(setup, weights, tokens, lambda: libraries.llama_cpp(setup, weights, flash=False))
    return _peer_logits(setup, weights, tokens, lambda: libraries.transformers(setup, weights))


def score(setup: Setup, contender: Contender, prose: list[int]) -> tuple[float, float]:
    """The mean KL, and the relative change in perplexity."""
    tokens = prose[:TOKENS]
    reference = _logits(setup, "transformers", "float32", tokens).log_softmax(1)
    loss = reference - _logits(setup, contender.family, contender.weights, tokens).log_softmax(1)
    kl = float((reference.exp() * loss).sum(1).mean())
    return kl, math.expm1(float(loss[:-1].gather(1, torch.tensor(tokens[1:])[:, None]).mean()))
