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
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend, reporting_memory
from llama_wizard.providers.reference.kernels.torch_ops import TorchOps
from llama_wizard.providers.reference.model.batch import Batch, Draw, Span
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.decoder import decode
from llama_wizard.providers.reference.model.forward import Logits
from llama_wizard.providers.reference.model.limits import Limits
from llama_wizard.providers.reference.model.rope import Floats

GRAPHS = "cuda-graphs"


class Runner:
    """A step waits for the card once, when its tokens or logits come back."""

    def __init__(self, model: Model, card: Card, kernels: Kernels, plain: TorchBackend) -> None:
        self._model, self._card, self._kernels, self._plain = model, card, kernels, plain
        self._buckets: list[int] = []
        self._graphs: dict[int, Callable[[], None]] = {}
        self._has_windows = any(attention.window for attention in model.spec.attentions)
        self._is_recurrent = any(layer.convolution for layer in model.layers)

    @property
    def has_graphs(self) -> bool:
        return bool(self._buckets)

    def _tile_tokens(self, for_prefill: bool) -> int:
        return attention.tile_tokens(self._model.spec.attentions, self._card.gpu, for_prefill)

    def _bucket_shape(self, tokens: int) -> Shape:
        """Room for any batch of that size: each token may be its own sequence, and want logits."""
        spans = tokens if self._is_recurrent else 0
        return Shape(tokens, tokens, tokens, self._tile_tokens(for_prefill=False), self._has_windows, spans)

    def _decode(
        self, embedded: dict[str, Tensor], step: Step, plain: TorchOps | None = None, rows: Tensor | None = None
    ) -> Tensor:
        ops = TritonOps(self._card, self._kernels, step, embedded, plain)
        return ops.computed(decode(ops, self._model, rows))

    def _embed(self, batch: Batch) -> dict[str, Tensor]:
        return {name: torch.as_tensor(table[batch.tokens]) for name, table in self._model.weights.tables.items()}

    def _launch(self, batch: Batch, shape: Shape, rows: Floats | None = None) -> Tensor:
        def upload(rows: Tensor) -> Tensor:
            return self._card.upload(torch.nn.functional.pad(rows, (0, 0, 0, shape.tokens - len(rows))))

        embedded = {name: upload(each) for name, each in self._embed(batch).items()}
        step = Step(self._card.upload(encode(batch, shape)), shape)
        plain = self._plain.ops(self._model, batch) if self._kernels.in_torch else None
        result = self._decode(embedded, step, plain, None if rows is None else upload(torch.from_numpy(rows)))
        return result[: len(batch.output_rows if self._model.weights.stage.has_head else batch.tokens)]

    def _replay(self, batch: Batch, bucket: int) -> Tensor:
        numbers = encode(batch, self._bucket_shape(bucket))
        self._card.upload(numbers, self._numbers[: len(numbers)])
        for name, rows in self._embed(batch).items():
            self._card.upload(rows, self._embedded[name][: len(batch.tokens)])
        self._graphs[bucket]()
        return self._logits[: len(batch.output_rows)]

    def capture_graphs(self, limits: Limits, findings: Findings) -> None:
        """Before any request, since the trials write to the cache. After a failure, CUDA is not asked again."""
        spec, device = self._model.spec, self._card.device
        buckets = [size for size in gpu_kernels.graph_buckets(limits.max_batch_size) if size <= limits.max_step_tokens]
        largest = buckets[-1]
        # A graph reads and writes fixed addresses. All of them share these.
        shape = self._bucket_shape(largest)
        table_room = shape.tables_start + shape.kinds * limits.max_table_entries
        self._numbers = torch.zeros(table_room, dtype=torch.int32, device=device)
        self._embedded = {
            name: torch.as_tensor(table[[0]]).new_zeros(largest, table.shape[1], device=device)
            for name, table in self._model.weights.tables.items()
        }
        self._logits = torch.zeros(largest, spec.vocab_size, device=device)

        def capture_and_replay(batch: Batch, bucket: int) -> Tensor:
            step = Step(self._numbers, self._bucket_shape(bucket))
            embedded = {name: rows[:bucket] for name, rows in self._embedded.items()}
            self._graphs[bucket] = self._card.capture(lambda: self._logits[:bucket].copy_(self._decode(embedded, step)))
            return self._replay(batch, bucket)

        for bucket in reversed(buckets):  # the largest first, so that the others fit in its memory
            tokens = [(bucket + at) % spec.vocab_size for at in range(min(bucket, 2))]
            batch = Batch([Span(tokens, 0, [0], len(tokens))])
            expected = self._launch(batch, self._bucket_shape(bucket))  # also compiles, which a capture may not
            if not findings.agrees(GRAPHS, functools.partial(capture_and_replay, batch, bucket), expected, 1e-3):
                return
        self._buckets = buckets

    def _compute(self, batch: Batch, rows: Floats | None = None) -> Tensor:
        fitting = self._buckets[bisect.bisect_left(self._buckets, len(batch.tokens)) :]
        if fitting:
            return self._replay(batch, fitting[0])
        for_prefill = len(batch.tokens) > 2 * len(batch.spans)
        shape = Shape.of(batch, self._tile_tokens(for_prefill), self._has_windows, self._is_recurrent)
        return self._launch(batch, shape, rows)

    @torch.inference_mode()
    @reporting_memory()
    def run(self, batch: Batch, rows: Floats | None = None) -> Floats:
        with self._card.active():
            return self._compute(batch, rows).cpu().numpy()

    @torch.inference_mode()
    @reporting_memory()
    def sample(self, batch: Batch, draws: list[Draw]) -> list[int]:
        with self._card.active():
            self._latest = logits = self._compute(batch)
            if not draws:
                return []
            if self._kernels.sampling:
                return sampling.sample(logits, draws, self._card.upload).tolist()
            return sampling.sample(logits.cpu(), draws, Tensor.cpu).tolist()

    @torch.inference_mode()
    @reporting_memory()
    def fetch_logits(self, rows: list[int]) -> Logits:
        with self._card.active():
            return self._latest[rows].cpu().numpy()
