"""Runs batches on the card: small ones by replaying a CUDA graph, others launch by launch."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from llama_wizard import gpu_kernels
from llama_wizard.memory import BLOCK_TOKENS, ceil_div
from llama_wizard.providers.reference.kernels.gpu import attention, editing, sampling
from llama_wizard.providers.reference.kernels.gpu.card import Card
from llama_wizard.providers.reference.kernels.gpu.checks import Findings
from llama_wizard.providers.reference.kernels.gpu.graphs import Graph, Recorder, leave_out
from llama_wizard.providers.reference.kernels.gpu.ops import Exchange, Kernels, TritonOps, communicate
from llama_wizard.providers.reference.kernels.gpu.step import Shape, Step, encode
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend, reporting_memory
from llama_wizard.providers.reference.model.batch import Batch, Draw, Score, Span
from llama_wizard.providers.reference.model.binding import Model
from llama_wizard.providers.reference.model.decoder import decode
from llama_wizard.providers.reference.model.forward import Logits, do_nothing
from llama_wizard.providers.reference.model.limits import MAX_SCORED_TOKENS, Limits
from llama_wizard.providers.reference.model.rope import Floats
from llama_wizard.providers.reference.model.weights import Stage

GRAPHS = "cuda-graphs"


class Runner:
    """A step waits for the card once, when its tokens or logits come back."""

    def __init__(self, model: Model, card: Card, kernels: Kernels, plain: TorchBackend) -> None:
        self._model, self._card, self._kernels, self._plain = model, card, kernels, plain
        self._graphs: dict[Shape, Graph] = {}  # the smallest first
        self._window = max((each.window or 0 for each in model.spec.attentions), default=0)
        self._spare = attention.spare_items(model.spec.attentions, card.processors)
        self._is_recurrent = any(layer.convolution for layer in model.layers)
        self._latest: Tensor | None = None
        self._scores: dict[int, Score] = {}
        self._launched: dict[Batch, Tensor] = {}  # at most one pass, whose logits nobody has asked for yet

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def _tile_tokens(self, for_prefill: bool) -> int:
        return attention.tile_tokens(self._model.spec.attentions, self._card.gpu, for_prefill)

    def _own_shape(self, batch: Batch) -> Shape:
        tile_tokens = self._tile_tokens(for_prefill=len(batch.tokens) > 2 * len(batch.spans))
        return Shape.of(batch, tile_tokens, self._window, self._is_recurrent, self._spare)

    def _bucket_shape(self, tokens: int, limits: Limits) -> Shape:
        """In a bucket for decoding, every token may want logits. In one for prompts, only each sequence's last."""
        for_prefill = tokens > gpu_kernels.decoding_bucket(limits.max_batch_size)
        tile_tokens, outputs = self._tile_tokens(for_prefill), limits.max_batch_size if for_prefill else tokens
        tiles = min(tokens, tokens // tile_tokens + outputs)  # each sequence's last tile may be partly empty
        spans = outputs if self._is_recurrent else 0
        return Shape(tokens, outputs, tiles, tile_tokens, self._window, spans, self._spare)

    def _embed(self, batch: Batch) -> dict[str, Tensor]:
        # index_select is five times as fast as indexing by a list, but a GGUF's table decodes its own rows.
        tokens = torch.from_numpy(np.array(batch.tokens))
        return {
            name: table.index_select(0, tokens) if isinstance(table, Tensor) else torch.as_tensor(table[batch.tokens])
            for name, table in self._model.weights.tables.items()
        }

    def _launch(self, batch: Batch, shape: Shape, exchange: Exchange, rows: Floats | None = None) -> Tensor:
        def upload(rows: Tensor) -> Tensor:
            return self._card.upload(torch.nn.functional.pad(rows, (0, 0, 0, shape.tokens - len(rows))))

        embedded = {name: upload(each) for name, each in self._embed(batch).items()}
        step = Step(self._card.upload(encode(batch, shape)), shape)
        plain = self._plain.ops(self._model, batch) if self._kernels.in_torch else None
        ops = TritonOps(self._card, self._kernels, step, embedded, plain, exchange)
        result = ops.computed(decode(ops, self._model, None if rows is None else upload(torch.from_numpy(rows))))
        return result[: len(batch.output_rows if self._model.weights.stage.has_head else batch.tokens)]

    def _lay_out(self, batch: Batch, shape: Shape) -> None:
        """For a graph. The card takes its work in order, so a pass that is still running keeps its own numbers."""
        numbers = encode(batch, shape)
        self._card.upload(numbers, self._numbers[: len(numbers)])

    def _replay(self, batch: Batch, graph: Graph, exchange: Exchange) -> Tensor:
        for name, rows in self._embed(batch).items():
            self._card.upload(rows, self._embedded[name][: len(batch.tokens)])
        graph.replay(len(batch.tokens), len(batch.output_rows), exchange)
        return self._logits[: len(batch.output_rows)]

    def capture_graphs(self, limits: Limits, findings: Findings) -> None:
        """Before any request, since the trials write to the cache. After a failure, CUDA is not asked again."""
        spec, device = self._model.spec, self._card.device
        buckets = [size for size in gpu_kernels.graph_buckets(limits.max_batch_size) if size <= limits.max_step_tokens]
        shapes = [self._bucket_shape(bucket, limits) for bucket in buckets]
        # A graph reads and writes fixed addresses. All of them share these.
        table_room = max(shape.tables_start + shape.kinds * limits.max_table_entries for shape in shapes)
        self._numbers = torch.zeros(table_room, dtype=torch.int32, device=device)
        self._embedded = {
            name: torch.as_tensor(table[[0]]).new_zeros(buckets[-1], table.shape[1], device=device)
            for name, table in self._model.weights.tables.items()
        }
        self._logits = torch.zeros(max(shape.outputs for shape in shapes), spec.vocab_size, device=device)
        recorder, graphs = Recorder(self._card), {}

        def capture_and_replay(batch: Batch, shape: Shape) -> Tensor:
            step = Step(self._numbers, shape)
            embedded = {name: rows[: shape.tokens] for name, rows in self._embedded.items()}

            def launch(exchange: Exchange) -> None:
                ops = TritonOps(self._card, self._kernels, step, embedded, exchange=exchange)
                self._logits[: shape.outputs].copy_(ops.computed(decode(ops, self._model)))

            graphs[shape] = recorder.capture(launch)
            self._lay_out(batch, shape)
            return self._replay(batch, graphs[shape], leave_out)

        for shape in reversed(shapes):  # the largest first, so that the others fit in its memory
            tokens = [(shape.tokens + at) % spec.vocab_size for at in range(min(shape.tokens, 2))]
            batch = Batch([Span(tokens, 0, [0], min(len(tokens), shape.outputs))])
            expected = self._launch(batch, shape, recorder.make_room)  # also compiles, which a capture may not
            if not findings.agrees(GRAPHS, functools.partial(capture_and_replay, batch, shape), expected, 1e-3):
                return
            del expected
        self._graphs = {shape: graphs[shape] for shape in shapes}

    def run_largest_step(self, limits: Limits) -> None:
        """A whole chunk of prompts with their log-probabilities, beside a full batch. It writes to the first block."""
        lengths = [1] * (limits.max_batch_size - 1)
        for done in range(0, limits.prefill_tokens, limits.max_seq_len):
            lengths.append(min(limits.prefill_tokens - done, limits.max_seq_len))
        spans = [Span([0] * length, 0, [0] * ceil_div(length, BLOCK_TOKENS), 1) for length in lengths]
        longest = max(spans, key=lambda span: span.end)
        longest.outputs = min(longest.end, MAX_SCORED_TOKENS)
        batch, rows = Batch(spans), None
        if self._model.weights.stage != Stage.whole(self._model.spec):
            rows = np.zeros((len(batch.tokens), self._model.spec.hidden_size), np.float32)
        self._launch(batch, self._own_shape(batch), leave_out, rows)

    def _make_ready(self, batch: Batch, rows: Floats | None = None) -> Callable[[], Tensor]:
        """Gives what launches the pass. Only that reads the batch's tokens, so a graph's other inputs go up now."""
        tokens, outputs = len(batch.tokens), max(len(batch.output_rows), len(batch.spans))
        for shape, graph in self._graphs.items():
            if tokens <= shape.tokens and outputs <= shape.outputs:
                self._lay_out(batch, shape)
                return functools.partial(self._replay, batch, graph, communicate)
        return functools.partial(self._launch, batch, self._own_shape(batch), communicate, rows)

    def _compute(self, batch: Batch, rows: Floats | None = None) -> Tensor:
        logits = self._launched.get(batch)
        self._launched.clear()
        return self._make_ready(batch, rows)() if logits is None else logits

    @torch.inference_mode()
    @reporting_memory()
    def prepare(self, batch: Batch) -> Callable[[], None]:
        with self._card.active():
            return functools.partial(self._launch_early, batch, self._make_ready(batch))

    @torch.inference_mode()
    @reporting_memory()
    def _launch_early(self, batch: Batch, launch: Callable[[], Tensor]) -> None:
        self._latest = None  # the plan has room for one step's logits
        with self._card.active():
            self._launched[batch] = launch()

    @torch.inference_mode()
    @reporting_memory()
    def run(self, batch: Batch, rows: Floats | None = None) -> Floats:
        with self._card.active():
            return self._card.download(self._compute(batch, rows)).numpy()

    @torch.inference_mode()
    @reporting_memory()
    def sample(self, batch: Batch, draws: Iterable[Draw], meanwhile: Callable[[], None] = do_nothing) -> list[int]:
        card, self._latest, self._scores = self._card, None, {}  # the last step's logits must not outlive it
        with card.active():
            self._latest = logits = self._compute(batch).contiguous()
            draws = list(draws)
            if not draws:
                meanwhile()
                return []
            wanted = {row: draw.alternatives for row, draw in enumerate(draws) if draw.alternatives is not None}
            if wanted:  # scores are the model's own, so these rows are copied before any edit
                scored_rows = card.upload(torch.tensor([*wanted]))
                unedited = logits.index_select(0, scored_rows)
            editing.edit(logits, {row: draw.edits for row, draw in enumerate(draws) if draw.edits}, card.upload)
            if self._kernels.sampling:
                tokens = sampling.sample(logits, draws, card.upload)
            else:
                tokens = card.upload(sampling.sample_in_torch(card.download(logits), draws))
            if not wanted:
                meanwhile()
                return card.download(tokens).tolist()
            scores = sampling.score(unedited, tokens.index_select(0, scored_rows), max(wanted.values()))
            both = torch.cat([tokens.float(), scores.flatten()])  # so that one copy brings them back
            meanwhile()
            both = card.download(both)
        for (row, count), numbers in zip(wanted.items(), both[len(draws) :].view(scores.shape).tolist(), strict=True):
            self._scores[row] = sampling.read_score(numbers, count)
        return both[: len(draws)].int().tolist()

    def fetch_scores(self) -> dict[int, Score]:
        return self._scores

    @torch.inference_mode()
    @reporting_memory()
    def fetch_logits(self, rows: list[int]) -> Logits:
        assert self._latest is not None
        with self._card.active():
            return self._card.download(self._latest.index_select(0, self._card.upload(torch.tensor(rows)))).numpy()
