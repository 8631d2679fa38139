"""Runs batches on the card: small ones by replaying a CUDA graph, others launch by launch."""

import bisect
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from llama_wizard import gpu_kernels
from llama_wizard.providers.reference.kernels.gpu import attention, sampling
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.gpu.ops import Kernels, TritonOps
from llama_wizard.providers.reference.kernels.gpu.step import Shape, Step, encode
from llama_wizard.providers.reference.kernels.interface import Model
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend, TorchOps
from llama_wizard.providers.reference.model.batch import Batch, Draw, Span
from llama_wizard.providers.reference.model.decoder import decode
from llama_wizard.providers.reference.model.forward import Logits
from llama_wizard.providers.reference.model.limits import Limits

GRAPHS = "cuda-graphs"


class Runner:
    """A step waits for the card once, when its tokens or logits come back."""

    def __init__(self, model: Model, card: Card, kernels: Kernels, plain: TorchBackend) -> None:
        self._model, self._card, self._kernels, self._plain = model, card, kernels, plain
        self._buckets: list[int] = []
        self._graphs: dict[int, Callable[[], None]] = {}

    @property
    def has_graphs(self) -> bool:
        return bool(self._buckets)

    def _bucket_shape(self, tokens: int) -> Shape:
        """Room for any batch of that size: each token may be its own sequence, and want logits."""
        return Shape(tokens, tokens, tokens, attention.tile_tokens(self._model.spec, self._card.gpu, for_prefill=False))

    def _decode(self, embedded: Tensor, step: Step, plain: TorchOps | None = None) -> Tensor:
        model, x = self._model, embedded.float()
        ops = TritonOps(model, self._card, self._kernels, step, plain)
        x = x if model.spec.embedding_scale == 1 else x * model.spec.embedding_scale
        return ops.computed(decode(ops, model.spec, model.weights, x))

    def _embed(self, batch: Batch) -> Tensor:
        return self._model.weights.embedding.index_select(0, torch.tensor(batch.tokens))

    def _launch(self, batch: Batch, shape: Shape) -> Tensor:
        embedded = self._embed(batch)
        embedded = torch.nn.functional.pad(embedded, (0, 0, 0, shape.tokens - len(embedded)))
        step = Step(self._card.upload(encode(batch, shape)), shape)
        plain = TorchOps(self._plain, self._model, batch) if self._kernels.needs_torch else None
        return self._decode(self._card.upload(embedded), step, plain)[: len(batch.output_rows)]

    def _replay(self, batch: Batch, bucket: int) -> Tensor:
        numbers = encode(batch, self._bucket_shape(bucket))
        self._card.upload(numbers, self._numbers[: len(numbers)])
        self._card.upload(self._embed(batch), self._embedded[: len(batch.tokens)])
        self._graphs[bucket]()
        return self._logits[: len(batch.output_rows)]

    def capture_graphs(self, limits: Limits, findings: Findings) -> None:
        """Before any request, since the trials write to the cache. After a failure, CUDA is not asked again."""
        spec, device = self._model.spec, self._card.device
        buckets = [size for size in gpu_kernels.graph_buckets(limits.max_batch_size) if size <= limits.max_step_tokens]
        largest = buckets[-1]
        # A graph reads and writes fixed addresses. All of them share these.
        table_room = self._bucket_shape(largest).tables_start + limits.blocks
        self._numbers = torch.zeros(table_room, dtype=torch.int32, device=device)
        self._embedded = torch.zeros(
            largest, spec.hidden_size, dtype=self._model.weights.embedding.dtype, device=device
        )
        self._logits = torch.zeros(largest, spec.vocab_size, device=device)

        def capture_and_replay(batch: Batch, bucket: int) -> Tensor:
            step = Step(self._numbers, self._bucket_shape(bucket))
            self._graphs[bucket] = self._card.capture(
                lambda: self._logits[:bucket].copy_(self._decode(self._embedded[:bucket], step))
            )
            return self._replay(batch, bucket)

        for bucket in reversed(buckets):  # the largest first, so that the others fit in its memory
            tokens = [(bucket + at) % spec.vocab_size for at in range(min(bucket, 2))]
            batch = Batch([Span(tokens, 0, [0], len(tokens))])
            expected = self._launch(batch, self._bucket_shape(bucket))  # also compiles, which a capture may not
            if not findings.agrees(GRAPHS, functools.partial(capture_and_replay, batch, bucket), expected, 1e-3):
                return
        self._buckets = buckets

    def _compute(self, batch: Batch) -> Tensor:
        fitting = self._buckets[bisect.bisect_left(self._buckets, len(batch.tokens)) :]
        if fitting:
            return self._replay(batch, fitting[0])
        for_prefill = len(batch.tokens) > 2 * len(batch.spans)
        return self._launch(
            batch, Shape.of(batch, attention.tile_tokens(self._model.spec, self._card.gpu, for_prefill))
        )

    @torch.inference_mode()
    def __call__(self, batch: Batch) -> Logits:
        with self._card.active():
            return self._compute(batch).cpu().numpy()

    @torch.inference_mode()
    def sample(self, batch: Batch, draws: list[Draw]) -> list[int]:
        with self._card.active():
            logits = self._compute(batch)
            if not draws:
                return []
            if self._kernels.sampling:
                return sampling.sample(logits, draws, self._card.upload).tolist()
            return sampling.sample(logits.cpu(), draws, Tensor.cpu).tolist()
