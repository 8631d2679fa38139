"""Streams a checkpoint, tensor by tensor, into the compressed-tensors layout."""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.functional import pad

from llama_wizard import memory
from llama_wizard.checkpoint.claims import is_harmless
from llama_wizard.checkpoint.containers import CONFIG_FILE
from llama_wizard.checkpoint.matrices import StoredMatrix
from llama_wizard.checkpoint.stored import TYPES
from llama_wizard.hub import Progress
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.formats.sources import TORCH_TYPES
from llama_wizard.providers.reference.model.matrix import DTYPES, Matrix, portable_scales, quantize
from llama_wizard.providers.reference.quantizer.calibration import Peaks
from llama_wizard.providers.reference.quantizer.description import describe
from llama_wizard.providers.reference.quantizer.error_feedback import (
    column_importance,
    plan_feedback,
    round_with_feedback,
)
from llama_wizard.providers.reference.quantizer.recipe import Recipe
from llama_wizard.providers.reference.quantizer.selection import Selection
from llama_wizard.providers.reference.quantizer.split_experts import Piece
from llama_wizard.providers.reference.quantizer.tensor_files import Named, write_tensors
from llama_wizard.providers.reference.text.files import write_text_files
from llama_wizard.schemes import BITS, BLOCK_SIZE, Scheme

_EXTRAS_PER_MATRIX = 3  # at most: its scales, its zero points and its shape


def _words(codes: Tensor, bits: int) -> Tensor:
    """The codes, offset to be unsigned and packed into 32-bit words, low bits first."""
    unsigned = pad(codes.view(torch.uint8) + 2 ** (bits - 1), (0, -codes.shape[1] % (32 // bits)))
    return (unsigned if bits == 8 else unsigned[:, 0::2] | unsigned[:, 1::2] << 4).contiguous().view(torch.int32)


def _tensors_of(stored: StoredMatrix, matrix: Matrix) -> Iterator[Named]:
    scheme = matrix.scheme
    assert matrix.scales is not None
    if scheme.is_fp8:
        yield f"{stored.name}.weight", matrix.codes.view(DTYPES[scheme.format])
    else:
        yield f"{stored.name}.weight_packed", _words(matrix.codes, BITS[scheme.format])
        yield f"{stored.name}.weight_shape", torch.tensor([stored.rows, stored.columns])
    if matrix.zeros is not None:  # packed down the rows
        yield f"{stored.name}.weight_zero_point", _words(matrix.zeros.t(), BITS[scheme.format]).t().contiguous()
    distinct = {"tensor": matrix.scales[0], "block": matrix.scales[::BLOCK_SIZE]}
    yield f"{stored.name}.weight_scale", distinct.get(scheme.granularity, matrix.scales)


class Writer:
    """Writes one checkpoint, with its adapter merged and the selected matrices quantized."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, selection: Selection) -> None:
        self._checkpoint, self._recipe, self._selection = checkpoint, recipe, selection
        self._dtype = DTYPES[checkpoint.inventory.stored]
        self._chosen = {f"{each[0].name}.weight": each for each in selection.chosen.values()}
        self._pieces: dict[str, list[Piece]] = {}  # by the fused tensor that they are cut from
        for piece in selection.pieces:
            self._pieces.setdefault(piece.source.weight.name, []).append(piece)
        self._tensors = {name: each for name, each in checkpoint.source.tensors.items() if not is_harmless(name)}
        for piece in selection.pieces:
            if piece.source.bias:  # it is written in pieces too
                self._tensors.pop(piece.source.bias.name, None)
        self._config = dict(checkpoint.config)
        self._rounded: dict[str, Path] = {}  # where each matrix that calibration has rounded waits, by its name
        self._own_head: StoredMatrix | None = None
        if (model := checkpoint.inventory.model) and checkpoint.spec.tied_head:
            self._tensors.pop(f"{model.head.name}.weight", None)
            if model.head.weight is not model.embedding or checkpoint.adapter:
                head, embedding = checkpoint.weight(model.head), checkpoint.values(model.embedding)
                if not torch.equal(head, embedding):
                    self._own_head = model.head
                    self._untie()
        elif checkpoint.adapter and checkpoint.adapter.overlay.unties_head:
            self._untie()

    def _untie(self) -> None:
        self._config["tie_word_embeddings"] = False
        if isinstance(text := self._config.get("text_config"), dict):
            self._config["text_config"] = text | {"tie_word_embeddings": False}

    def size(self) -> int:
        quantized = sum(memory.matrix_bytes(each.rows, each.columns, scheme) for each, scheme in self._chosen.values())
        replaced = sum(each.rows * each.columns * TYPES[each.weight.dtype][0] for each, _ in self._chosen.values())
        plain = sum(tensor.size for tensor in self._tensors.values()) - replaced
        return quantized + plain + (self._own_head.weight.size if self._own_head else 0)

    def _activation_scale(self, peak: float) -> Tensor:
        return portable_scales(torch.tensor([peak / torch.finfo(DTYPES["e4m3"]).max]), self._dtype)

    def round_ahead(self, folder: Path, matrices: list[StoredMatrix], moments: Tensor) -> None:
        """Rounds matrices that share an input with error feedback. They wait in `folder`, to spare memory."""
        chosen = [self._chosen[each.weight.name] for each in matrices if each.weight.name in self._chosen]
        if not chosen:
            return
        feedback, importance = plan_feedback(moments), column_importance(moments)
        for stored, scheme in chosen:
            weight = self._checkpoint.weight(stored)
            matrix = round_with_feedback(weight, quantize(weight, scheme, None, self._dtype, importance), feedback)
            file = self._rounded[stored.name] = folder / f"{len(self._rounded)}.rounded"
            file.write_bytes(save({name: each.contiguous() for name, each in _tensors_of(stored, matrix)}))

    def _quantized(self, stored: StoredMatrix, scheme: Scheme, threads: Executor) -> Iterator[Named]:
        if file := self._rounded.get(stored.name):
            yield from load(file.read_bytes()).items()
            file.unlink()
        else:
            yield from _tensors_of(stored, quantize(self._checkpoint.weight(stored), scheme, threads, self._dtype))

    def _split(self, pieces: list[Piece], threads: Executor) -> Iterator[Named]:
        for source, own_pieces in groupby(pieces, lambda piece: piece.source):
            weight = self._checkpoint.weight(source)
            for piece in own_pieces:
                name, rows = piece.matrix.name, weight[piece.rows]
                if chosen := self._chosen.get(f"{name}.weight"):
                    yield from _tensors_of(piece.matrix, quantize(rows, chosen[1], threads, self._dtype))
                else:
                    yield f"{name}.weight", rows.to(self._dtype)
                if source.bias:
                    yield f"{name}.bias", self._checkpoint.values(source.bias)[piece.rows].to(self._dtype)

    def _stream(self, peaks: Peaks, threads: Executor, progress: Progress) -> Iterator[Named]:
        done, total = 0, sum(tensor.size for tensor in self._tensors.values())
        for name, tensor in self._tensors.items():
            progress("Quantizing", done, total)
            if name in self._pieces:
                yield from self._split(self._pieces[name], threads)
            elif name in self._chosen:
                stored, scheme = self._chosen[name]
                yield from self._quantized(stored, scheme, threads)
                if self._recipe.static_activations:
                    yield f"{stored.name}.input_scale", self._activation_scale(peaks.inputs[stored.name])
            else:
                yield name, self._checkpoint.values(tensor).to(TORCH_TYPES[tensor.dtype])
            done += tensor.size
        if self._own_head:
            yield f"{self._own_head.name}.weight", self._checkpoint.weight(self._own_head).to(self._dtype)
        for module, heads in peaks.attention.items():
            for letter, peak in zip("qkv", heads, strict=True):
                if self._recipe.query_scales if letter == "q" else self._recipe.kv_scales:
                    yield f"{module}.{letter}_scale", self._activation_scale(peak)
        progress("Quantizing", total, total)

    def _write_small_files(self, folder: Path) -> None:
        source, adapter = self._checkpoint.folder, self._checkpoint.adapter
        write_text_files(source, adapter.overlay.folder if adapter else None, folder)
        if "auto_map" in self._config:
            for file in source.glob("*.py"):
                shutil.copyfile(file, folder / file.name)
        dtype = str(self._dtype).removeprefix("torch.")
        dtypes = {key: dtype for key in ("dtype", "torch_dtype") if key in self._config} or {"dtype": dtype}
        description = describe(self._recipe, self._selection, self._checkpoint.spec.family)
        config = self._config | dtypes | {"quantization_config": description}
        (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", "utf-8")

    def write(self, folder: Path, peaks: Peaks, threads: Executor, progress: Progress) -> None:
        like = [*self._tensors, "lm_head.weight", *list(self._chosen) * _EXTRAS_PER_MATRIX, *list(peaks.attention) * 3]
        like += [f"{piece.matrix.name}.{each}" for piece in self._selection.pieces for each in ("weight", "bias")]
        write_tensors(folder, self._stream(peaks, threads, progress), like)
        self._write_small_files(folder)
