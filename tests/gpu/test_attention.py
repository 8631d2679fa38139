import dataclasses
import random

import numpy as np
import pytest
import torch

from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.rope import Rope
from llama_wizard.providers.reference.kernels.gpu import attention as paged
from llama_wizard.providers.reference.kernels.gpu import work_items
from llama_wizard.providers.reference.kernels.gpu.step import Shape, Step, encode
from llama_wizard.providers.reference.kernels.torch_backend import TorchBackend
from llama_wizard.providers.reference.kernels.torch_ops import TorchOps
from llama_wizard.providers.reference.model.batch import Batch, Span
from support.layers import attention_for

FIRST, SECOND = [5, 1, 3], [2, 4]
STEPS = [
    [Span([0] * 40, 0, FIRST, 1), Span([0], 0, SECOND, 1)],
    [Span([0] * 25, 40, FIRST, 1), Span([0] * 31, 1, SECOND, 1)],
    [Span([0], 32, SECOND, 1), Span([0] * 3, 65, FIRST, 3)],
]
SPARE = [1, 1, 6]  # work items, with which the last step splits the longer context


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "rotated", "format", "extras"),
    [
        (3, 1, 24, 24, "fp16", ()),
        (2, 2, 80, 20, "fp16", ("window",)),
        (4, 2, 8, 8, "e4m3", ()),
        (6, 2, 32, 32, "e4m3", ("scales", "norms", "window")),
        (20, 1, 16, 16, "fp16", ("norms", "scales")),
        (4, 2, 16, 8, "fp16", ("sinks", "window")),
        (2, 1, 512, 128, "fp16", ("norms", "values from keys")),
        (4, 1, 128, 128, "bf16", ()),
    ],
)
def test_attention_matches_torch_through_prefill_and_decoding(card, heads, kv_heads, head_dim, rotated, format, extras):
    if format == "bf16" and (card.device.type == "cpu" or card.gpu.capability < (8, 0)):
        pytest.skip("Needs a card with bf16, which the interpreter can't multiply.")
    device, backend = card.device, TorchBackend(card.device)
    spec = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        rope=Rope(rotated, 30),
        score_scale=1.3 * head_dim**-0.5,
        window=66 if "sinks" in extras else 7 if "window" in extras else None,
        values_from_keys="values from keys" in extras,
    )
    vectors = {f"{name}_norm": 0.5 + torch.rand(head_dim) for name in ("query", "key") if "norms" in extras}
    if "scales" in extras and format == "e4m3":
        vectors |= {f"{name}_scales": 0.01 + torch.rand(kv_heads) for name in ("key", "value")}
    if spec.values_from_keys:
        vectors["value_norm"] = 0.5 + torch.rand(head_dim)
    if "sinks" in extras:
        vectors |= {"sinks": 2 * torch.randn(heads), "query_scales": 0.5 + torch.rand(128)}
    ours, theirs = (attention_for(backend, spec, format, vectors) for _ in range(2))
    for storage in (ours.keys, ours.values):
        storage.view(torch.uint8).fill_(255)  # the NaN that a failed request may leave

    for spare, spans in zip(SPARE, STEPS, strict=True):
        is_last = spans is STEPS[-1]
        batch = Batch([dataclasses.replace(span, window_blocks=[block + 6 for block in span.blocks]) for span in spans])
        tile_tokens = paged.tile_tokens([spec], card.gpu, for_prefill=not is_last)
        shape = Shape.of(batch, tile_tokens, spec.window or 0, spare=spare)
        if is_last:  # padded, as in a graph
            shape = dataclasses.replace(shape, tokens=6, tiles=5)
        qkv, tokens = torch.randn(shape.tokens, spec.value_column + spec.kv_width, device=device), len(batch.tokens)
        step = Step(card.upload(encode(batch, shape)), shape)
        assert step.pages.merges.any() or not is_last
        result = paged.attend(qkv, ours, step, card.gpu)
        expected = TorchOps(backend.device, None, None, batch).attend(qkv[:tokens], theirs)
        torch.testing.assert_close(result[:tokens], expected, rtol=0, atol=0.004 if format == "fp16" else 0.04)
    # A layer that shares this cache has only queries, and must leave it as it is.
    reader = dataclasses.replace(ours, spec=dataclasses.replace(spec, kv_source=0), key_norm=None, value_norm=None)
    shared = paged.attend(qkv[:, : spec.query_width].contiguous(), reader, step, card.gpu)
    torch.testing.assert_close(shared[:tokens], result[:tokens])
    for storage in (ours.keys, ours.values):
        assert (storage.view(torch.uint8)[[0, 6]] == 255).all(), "wrote to a block that no table names"


def tiles_at(positions):
    return np.array([(row, 1, position, 0) for row, position in enumerate(positions)], np.int32)


@pytest.mark.parametrize(("window", "splits"), [(0, 13), (4096, 3), (512, 1)])
def test_only_the_long_context_of_a_full_batch_is_split(window, splits):
    items, merges = work_items.cut(tiles_at([1000] * 127 + [32000]), window, spare=66)
    assert len(items) == 127 + splits
    assert merges.tolist() == ([[127, 1, 0, splits]] if splits > 1 else [])


def test_work_items_cover_every_tile_within_the_room_that_a_graph_has():
    chance = random.Random(0)
    for _ in range(300):
        tiles = tiles_at([int(2 ** chance.uniform(0, 17)) for _ in range(chance.randint(1, 40))])
        shape = Shape(1, 1, len(tiles), 1, spare=chance.randint(1, 70))
        items, merges = work_items.cut(tiles, chance.choice([0, 100, 5000]), shape.spare)
        assert len(items) <= shape.items and len(merges) <= shape.merges
        splits = dict.fromkeys(range(len(tiles)), 1) | {row: count for row, _, _, count in merges.tolist()}
        wanted = [[row, split, count] for row, count in splits.items() for split in range(count)]
        assert sorted(items[:, [0, 4, 5]].tolist()) == wanted
        for row, _, first, count in merges.tolist():
            assert items[first : first + count, 0].tolist() == [row] * count and first + count <= 2 * shape.spare
