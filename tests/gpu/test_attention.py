import dataclasses

import pytest
import torch

from llama_wizard.architecture.mixers import AttentionSpec
from llama_wizard.architecture.rope import Rope
from llama_wizard.providers.reference.kernels.gpu import attention as paged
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


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "rotated", "format", "extras"),
    [
        (3, 1, 24, 24, "fp16", ()),
        (2, 2, 80, 20, "fp16", ("window",)),
        (4, 2, 8, 8, "e4m3", ()),
        (6, 2, 32, 32, "e4m3", ("scales", "norms", "window")),
        (20, 1, 16, 16, "fp16", ("norms", "scales")),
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
        window=7 if "window" in extras else None,
    )
    vectors = {f"{name}_norm": 0.5 + torch.rand(head_dim) for name in ("query", "key") if "norms" in extras}
    if "scales" in extras and format == "e4m3":
        vectors |= {f"{name}_scales": 0.01 + torch.rand(kv_heads) for name in ("key", "value")}
    ours, theirs = (attention_for(backend, spec, format, vectors) for _ in range(2))
    for storage in (ours.keys, ours.values):
        storage.view(torch.uint8).fill_(255)  # the NaN that a failed request may leave

    for splits, spans in enumerate(STEPS, start=1):
        is_last = spans is STEPS[-1]
        batch = Batch([dataclasses.replace(span, window_blocks=[block + 6 for block in span.blocks]) for span in spans])
        shape = Shape.of(batch, paged.tile_tokens([spec], card.gpu, for_prefill=not is_last), bool(spec.window))
        if is_last:  # padded, as in a graph
            shape = dataclasses.replace(shape, tokens=6, tiles=5)
        qkv, tokens = torch.randn(shape.tokens, (heads + 2 * kv_heads) * head_dim, device=device), len(batch.tokens)
        result = paged.attend(qkv, ours, Step(card.upload(encode(batch, shape)), shape), card.gpu, splits)
        expected = TorchOps(backend.device, None, None, batch).attend(qkv[:tokens], theirs)
        torch.testing.assert_close(result[:tokens], expected, rtol=0, atol=0.004 if format == "fp16" else 0.04)
    for storage in (ours.keys, ours.values):
        assert (storage.view(torch.uint8)[[0, 6]] == 255).all(), "wrote to a block that no table names"
